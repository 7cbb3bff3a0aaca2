// In sparse attention each query token has keys of its own, so it counts as a sequence of its own.
#pragma once

#include "attention/problem/sequence.hpp"
#include "runtime/query_token.hpp"

namespace pagewarp {

struct ListedToken {
  Sequence sequence;  ///< Of one query, or of none if the token is not in use.
  Range visible;      ///< The slots that the mask leaves it. Like blocks, they count the left pad.

  PAGEWARP_HOST_DEVICE static ListedToken read(const Problem& problem, const QueryToken& query) {
    ListedToken token{};
    token.sequence.entry = query.slot.page;
    if (query.is_used()) {
      Sequence& sequence = token.sequence = read_sequence(problem, query.entry);
      const int32_t* pads = problem.keys.left_pad;
      const int pad = pads != nullptr && sequence.keys > 0 ? greater(pads[query.entry], 0) : 0;
      const Range seen = problem.mask.visible(query.index, query.length, sequence.keys);
      token.visible = {pad + seen.begin, pad + seen.end};
      sequence.key_offset -= pad;
    }
    token.sequence.queries = {
        .offset = query.slot.token, .length = query.is_used() ? 1 : 0, .reserved = 1};
    return token;
  }
};

}  // namespace pagewarp
