#include "rowwise/problem/strip_tensor.hpp"

#include <limits>

#include "attention/problem/problem.hpp"
#include "rowwise/problem/strip.hpp"
#include "runtime/refuse.hpp"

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

PagedTensor as_strip_tensor(const Argument& tensor, bool takes_odd_widths) {
  return tensor.as_paged({.pages = "pages or rows",
                          .max_pages = std::numeric_limits<int>::max(),
                          .tokens = "tokens",
                          .max_tokens = kMaxTokens,
                          .max_heads = kMaxHeads,
                          .max_width = kMaxWidth,
                          .takes_odd_widths = takes_odd_widths});
}

PagedTensor as_token_tensor(const Argument& tensor) {
  const PagedTensor paged = as_strip_tensor(tensor);
  if (paged.tokens() > kMaxTokens) {
    refuse(tensor.name(), " has ", paged.pages, " sequences of ", paged.page_size,
           " tokens; expected at most ", kMaxTokens, " tokens in all");
  }
  return paged;
}

}  // namespace pagewarp
