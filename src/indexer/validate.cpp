#include "indexer/validate.hpp"

#include <string>

#include "runtime/host_mirror.hpp"
#include "runtime/ragged_arguments.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::indexer {
namespace {

void validate_row_length(const Problem& problem, Slot query) {
  const int length = *problem.row_lengths[query];
  if (length <= problem.keys.capacity) return;
  const bool packed = problem.queries.packing == Packing::packed;
  refuse("row_lengths[", packed ? "" : std::to_string(query.page) + ", ", query.token, "] is ",
         length, "; expected at most ", problem.keys.capacity,
         ", the sequence's slots in page_table");
}

}  // namespace

void validate_contents(const Problem& problem) {
  validate_extents(problem.queries, problem.batch,
                   {.offsets = "cu_seqlens_q", .used = nullptr, .storage = "q"});
  validate_extents(problem.keys, problem.batch,
                   {.offsets = nullptr, .used = "seqused_k", .storage = "page_table"});

  int checked = 0;  // Keys of the latest token's sequence.
  for (int64_t number = 0; number < problem.q.tokens(); ++number) {
    const QueryToken token = problem.token(number);
    if (!token.is_used()) continue;
    if (token.index == 0) checked = 0;
    if (problem.row_lengths.data != nullptr) validate_row_length(problem, token.slot);
    const int visible = problem.visible(token);
    validate_pages(problem.page_table, token.entry, {checked, visible}, problem.codes, "cache");
    checked = greater(checked, visible);
  }
}

void validate_device_contents(const Problem& problem, const gpu::Launch& launch) {
  Problem mirrored = problem;
  HostMirror mirror(launch);
  mirror.redirect(mirrored.queries, problem.batch);
  mirror.redirect(mirrored.keys, problem.batch);
  mirror.redirect(mirrored.page_table, problem.batch, problem.keys.capacity);
  auto& [lengths, page_stride, token_stride] = mirrored.row_lengths;
  mirror.redirect_rows(lengths, page_stride, problem.q.pages,
                       (problem.q.page_size - 1) * token_stride + 1);
  validate_contents(mirrored);
}

}  // namespace pagewarp::indexer
