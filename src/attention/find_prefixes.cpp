// The entry point that finds a step's shared prefixes: from its page table to a tree, on their
// device.
#include "attention/cpu/prefix_finder.hpp"
#include "attention/problem/common_arguments.hpp"
#include "attention/sm90/forward.hpp"
#include "pagewarp/attention.hpp"
#include "runtime/argument.hpp"
#include "runtime/ragged_arguments.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

Problem lengths_and_table(const FindPrefixesArgs& args, const Argument& lengths) {
  Problem problem;
  lengths.require_rank(1, "[batch]");
  lengths.require_valid_device();
  problem.batch = lengths.require_size(0, "sequences", 0, kMaxPrefixBatch);
  problem.queries =
      step_queries({"cu_seqlens_q", args.cu_seqlens_q}, args.queries, lengths, /*group=*/1);
  if (const Argument rows{"cache_batch_idx", args.cache_batch_idx}) {
    rows.require_shape({problem.batch}, "[batch]");
    problem.cache_batch_idx = index_data(rows, lengths);
  }

  if (args.page_size < 1 || args.page_size > kMaxTokens) {
    refuse("page_size is ", args.page_size, "; expected 1 to ", kMaxTokens);
  }
  const auto [table, rows, capacity] =
      as_page_table({"page_table", args.page_table}, lengths,
                    args.cache_batch_idx ? 0 : problem.batch, static_cast<int>(args.page_size));
  problem.page_table = table;
  problem.cache_rows = rows;
  problem.keys = {.capacity = capacity, .used = index_data(lengths, lengths)};
  return problem;
}

}  // namespace

void find_prefixes(const FindPrefixesArgs& args, void* stream) {
  const Argument lengths("seqused_k", args.seqused_k);
  const Problem problem = lengths_and_table(args, lengths);
  PrefixTree* tree = prefixes_data(args.prefixes, lengths);
  if (lengths.device() == kCpu) {
    cpu::find_prefixes(problem, tree);
  } else {
    gpu::find_prefixes(
        problem, tree,
        {.device = lengths.device(), .stream = stream, .workspace = nullptr, .sm_margin = 0});
  }
}

}  // namespace pagewarp
