#include "api/strip_tensor.hpp"

#include <limits>

#include "api/refuse.hpp"
#include "attention/cache/strip.hpp"
#include "plan/problem.hpp"

namespace pagewarp {
namespace {

// Within these limits, a token's columns fit in an int.
constexpr int kMaxWidth = 1 << 10;
constexpr int kMaxHeads = 1 << 20;

}  // namespace

void require_token_rank(const Argument& tensor) {
  tensor.require_rank(tensor.rank() == 3 ? 3 : 4,
                      "[batch, tokens, heads, dim], or packed [tokens, heads, dim]");
}

PagedTensor as_strip_tensor(const Argument& tensor) {
  const int64_t width = tensor.size(-1);
  if (width < kStripColumns || width > kMaxWidth || width % kStripColumns != 0) {
    refuse(tensor.name(), " has head dimension ", width, "; expected a multiple of ", kStripColumns,
           " from ", kStripColumns, " to ", kMaxWidth);
  }
  const bool packed = tensor.rank() == 3;
  const int pages =
      packed ? 1 : tensor.require_size(0, "pages or rows", 0, std::numeric_limits<int>::max());
  const int tokens = tensor.require_size(-3, "tokens", 0, kMaxTokens);
  const int heads = tensor.require_size(-2, "heads", 1, kMaxHeads);
  tensor.require_vector_rows();
  return {.data = tensor.data<char>(),
          .pages = pages,
          .page_size = tokens,
          .heads = heads,
          .width = static_cast<int>(width),
          .page_stride = packed ? 0 : tensor.byte_stride(0),
          .token_stride = tensor.byte_stride(-3),
          .head_stride = tensor.byte_stride(-2)};
}

PagedTensor as_token_tensor(const Argument& tensor) {
  const PagedTensor paged = as_strip_tensor(tensor);
  if (int64_t{paged.pages} * paged.page_size > kMaxTokens) {
    refuse(tensor.name(), " has ", paged.pages, " sequences of ", paged.page_size,
           " tokens; expected at most ", kMaxTokens, " tokens in all");
  }
  return paged;
}

}  // namespace pagewarp
