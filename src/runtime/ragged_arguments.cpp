#include "runtime/ragged_arguments.hpp"

#include <algorithm>
#include <limits>

#include "runtime/batch_limits.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

void validate_offsets(const SequenceExtents& extents, int batch, const ExtentNames& names) {
  const int32_t* offsets = extents.offsets;
  if (offsets[0] < 0) refuse(names.offsets, "[0] is ", offsets[0], "; expected 0 or more");
  for (int i = 0; i <= batch; ++i) {
    const int previous = offsets[greater(i - 1, 0)];
    if (offsets[i] < previous) {
      refuse(names.offsets, "[", i, "] is ", offsets[i], "; expected at least ", previous,
             ", the offset before it");
    }
    if (extents.packing == Packing::packed && offsets[i] > extents.capacity) {
      refuse(names.offsets, "[", i, "] is ", offsets[i], "; expected at most ", extents.capacity,
             ", the tokens in ", names.storage);
    }
    if (offsets[i] - previous > extents.capacity) {
      refuse(names.offsets, "[", i, "] is ", offsets[i], ", a length of ", offsets[i] - previous,
             "; expected a length of at most ", extents.capacity, ", the sequence's slots in ",
             names.storage);
    }
  }
}

}  // namespace

void require_one_per_token(const Argument& tensor, const Argument& tokens) {
  if (tokens.rank() == 3) {
    tensor.require_shape({tokens.size(0)}, "[tokens]");
  } else {
    tensor.require_shape({tokens.size(0), tokens.size(1)}, "[batch, tokens]");
  }
}

Queries as_queries(const PagedTensor& q, const Argument& offsets, const Argument& model) {
  if (!offsets) return {.batch = q.pages, .extents = {.capacity = q.page_size}};
  offsets.require_rank(1, "[batch + 1]");
  return {.batch = offsets.require_size(0, "entries", 1, kMaxSequences + 1) - 1,
          .extents = {.capacity = q.page_size,
                      .packing = Packing::packed,
                      .offsets = index_data(offsets, model)}};
}

CheckedPageTable as_page_table(const Argument& table, const Argument& model, int least_rows,
                               int page_size) {
  table.require_rank(2, "[rows, pages per row]");
  const int rows = table.require_size(0, "rows", least_rows, std::numeric_limits<int>::max());
  const Divisor divisor(std::max(page_size, 1));
  const int columns = table.require_size(1, "pages in a row", 0, divisor.quotient(kMaxTokens));
  return {.table = {.ids = index_data(table, model),
                    .row_stride = table.stride(0),
                    .page_size = divisor},
          .rows = rows,
          .capacity = columns * page_size};
}

void validate_extents(const SequenceExtents& extents, int batch, const ExtentNames& names) {
  if (extents.offsets != nullptr) validate_offsets(extents, batch, names);

  SequenceExtents unpadded = extents;
  unpadded.left_pad = nullptr;
  for (int i = 0; i < batch; ++i) {
    const Extent extent = unpadded[i];
    if (extents.used != nullptr && extents.used[i] > extent.reserved) {
      refuse(names.used, "[", i, "] is ", extents.used[i], "; expected at most ", extent.reserved,
             ", the sequence's slots in ", names.storage);
    }
    if (extents.left_pad == nullptr) continue;
    const int pad = extents.left_pad[i];
    if (pad < 0) refuse("cache_leftpad[", i, "] is ", pad, "; expected 0 or more");
    if (extent.length > 0 && pad > extent.length) {
      refuse("cache_leftpad[", i, "] is ", pad, "; expected at most ", extent.length,
             ", the sequence's used length");
    }
  }
}

void validate_pages(const PageTable& table, int row, Range slots, const PagedTensor& pool,
                    const char* pool_name) {
  if (slots.empty()) return;
  const int last = table.page_size.quotient(slots.end - 1);
  for (int column = table.page_size.quotient(slots.begin); column <= last; ++column) {
    const int page = table.page_of(row, column * table.page_size.value());
    if (!pool.holds(page)) {
      refuse("page_table[", row, ", ", column, "] is ", page, "; expected 0 to ", pool.pages - 1,
             ", a page of ", pool_name);
    }
  }
}

}  // namespace pagewarp
