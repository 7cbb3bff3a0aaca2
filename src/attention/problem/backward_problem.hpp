// A backward call that has passed the host's checks, in the one form that both back ends read.
//
//   weights      P = exp(logits - lse)
//   delta        for each row, grad_out · out - grad_lse
//   grad_logits  P * (D * (grad_out V^T) - delta), where D is 0 or dropout's scale
//   grad_sinks   -exp(sink - lse) * delta, summed over a head's rows in use
//
// A row in use that sees no key has a delta of -grad_lse. Nothing is read from a row not in use.
#pragma once

#include "attention/problem/problem.hpp"

namespace pagewarp {

/// The forward problem has no page table, cache index, prefix or hints, and its LSE is set.
struct BackwardProblem : Problem {
  // Laid out as `Problem` says of its own tensors.
  PagedTensor grad_out{};
  PagedTensor grad_q{};
  PagedTensor grad_k{};
  PagedTensor grad_v{};
  LseTensor grad_lse{};        ///< Null data counts as zeros.
  void* grad_sinks = nullptr;  ///< [heads] of `sinks_dtype`, or null.
  bool deterministic = false;
};

}  // namespace pagewarp
