// The arguments that describe a ragged batch and its pages: their shapes, and what they hold.
#pragma once

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/sequence_extents.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {

/// The shape of a tensor with an element for each token of `tokens`, which has rank 3 or 4.
void require_one_per_token(const Argument& tensor, const Argument& tokens);

struct Queries {
  int batch;
  SequenceExtents extents;
};

/// The sequences of `q`, which is packed if there are `offsets`, on the device of `model`.
Queries as_queries(const PagedTensor& q, const Argument& offsets, const Argument& model);

struct CheckedPageTable {
  PageTable table;
  int rows;
  int capacity;  ///< The slots of a row.
};

/// Checks a table of at least `least_rows` rows, on the device of `model`.
CheckedPageTable as_page_table(const Argument& table, const Argument& model, int least_rows,
                               int page_size);

/// The arguments behind one SequenceExtents.
struct ExtentNames {
  const char* offsets;
  const char* used;
  const char* storage;
};

/// Refuses the first bad offset, length or left pad. The arrays are the host's.
void validate_extents(const SequenceExtents& extents, int batch, const ExtentNames& names);

/// Refuses the first page id that lies outside `pool`, among those of some slots of a table's row.
void validate_pages(const PageTable& table, int row, Range slots, const PagedTensor& pool,
                    const char* pool_name);

}  // namespace pagewarp
