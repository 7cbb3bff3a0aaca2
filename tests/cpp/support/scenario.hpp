// An attention call described by what it means, apart from how its tensors are stored.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "host_tensor.hpp"
#include "mask_rule.hpp"
#include "pagewarp/attention.hpp"

namespace pagewarp::test {

struct Request {
  int queries;
  int keys;
};

struct Element {
  int request;
  int token;
  int head;
  int column;
};

using Values = std::function<double(Element)>;

/// Multiples of 1/32 from -2 to 2, which every type holds exactly.
Values noise(int seed);
Values constant(double value);

struct Scenario {
  std::vector<Request> requests;
  DType dtype = DType::float32;
  int kv_heads = 1;
  int group = 1;
  int dim = 8;
  int value_dim = 8;

  MaskRule mask{};
  std::optional<float> scale{};
  float softcap = 0;
  std::optional<DType> sinks{};

  Values q = noise(1);
  Values k = noise(2);
  Values v = noise(3);

  int heads() const { return kv_heads * group; }
  double sink(int head) const;
};

struct Row {
  std::vector<double> out;
  double lse;

  bool operator==(const Row&) const = default;
};

/// The textbook formula in double precision. A token past the request's queries sees no key.
Row reference_row(const Scenario& scenario, int request, int token, int head);

/// The relative error of rounding a result once.
inline double rounding_error(DType dtype) {
  if (dtype == DType::float32) return 0x1p-24;
  return dtype == DType::float16 ? 0x1p-11 : 0x1p-8;
}

enum class Storage { dense, packed, paged };

struct Arrangement {
  Storage queries = Storage::dense;
  Storage keys = Storage::dense;
  int page_size = 16;
  int spare_tokens = 0;  ///< Unused slots after each sequence, and around a packed tensor.
  int left_pad = 0;      ///< The most that a request has.
  bool shuffled_rows = false;
  Strides strides = Strides::contiguous;
};

/// A scenario's tensors. A slot that no query sees holds NaN, and a page of such slots has id -1.
class Call {
 public:
  Call(const Scenario& scenario, const Arrangement& arrangement);

  AttentionArgs args() const;

  /// Calls `visit(request, token, head, row)` for every row of the output, in use or not.
  void for_each_row(const std::function<void(int, int, int, const Row&)>& visit) const;

  /// The rows in use, in an order that does not depend on the arrangement.
  std::vector<Row> used_rows() const;

  /// Whether exactly the elements of out and lse were written, and nothing around them.
  bool wrote_only_its_outputs() const;

 private:
  /// Where each request's keys go.
  struct KeySlots {
    std::vector<int32_t> pads;
    std::vector<int32_t> offsets;
    std::vector<int32_t> rows;
    int row_count = 0;
    int capacity = 0;  ///< Of a row, or of the packed tensor.
  };

  int batch() const { return static_cast<int>(scenario_.requests.size()); }
  bool packed_queries() const { return arrangement_.queries == Storage::packed; }
  void store_queries();
  KeySlots store_key_indices();
  void store_keys(const KeySlots& slots);
  void store_key(int request, int key, int page, int token);
  bool is_seen(const Request& request, int key) const;

  Scenario scenario_;
  Arrangement arrangement_;
  std::vector<int32_t> query_offsets_;
  HostTensor q_, k_, v_, out_, lse_, sinks_;
  HostTensor cu_seqlens_q_, cu_seqlens_k_, seqused_q_, seqused_k_;
  HostTensor cache_leftpad_, cache_batch_idx_, page_table_;
};

}  // namespace pagewarp::test
