// The entry point that plans a step: from its lengths to start hints, on their device.
#include "attention/cpu/plan.hpp"
#include "attention/problem/common_arguments.hpp"
#include "attention/sm90/forward.hpp"
#include "pagewarp/attention.hpp"
#include "runtime/argument.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp {
namespace {

/// Every KV head has as many stream-K blocks as the next, so one stands for them all.
Problem lengths_and_mask(const PlanArgs& args, const Argument& lengths) {
  Problem problem;
  lengths.require_rank(1, "[batch]");
  lengths.require_valid_device();
  problem.batch = lengths.require_size(0, "sequences", 0, kMaxSequences);
  problem.cache_rows = problem.batch;
  problem.keys = {.capacity = kMaxTokens, .used = index_data(lengths, lengths)};
  if (const Argument pads{"cache_leftpad", args.cache_leftpad}) {
    pads.require_shape({problem.batch}, "[batch]");
    problem.keys.left_pad = index_data(pads, lengths);
  }

  if (args.group_size < 1 || args.group_size > kMaxQueryRows) {
    refuse("group_size is ", args.group_size, "; expected 1 to ", kMaxQueryRows);
  }
  problem.group = Divisor(static_cast<int>(args.group_size));
  problem.k.heads = 1;
  problem.queries = step_queries({"cu_seqlens_q", args.cu_seqlens_q}, args.queries, lengths,
                                 problem.group.value());
  problem.mask = make_mask(args.window, args.chunk);
  return problem;
}

}  // namespace

void plan(const PlanArgs& args, void* stream) {
  const Argument lengths("seqused_k", args.seqused_k);
  const Problem problem = lengths_and_mask(args, lengths);
  int32_t* hints = plan_data(args.plan, lengths);
  if (lengths.device() == kCpu) {
    cpu::find_start_hints(problem, hints);
  } else {
    gpu::find_start_hints(
        problem, hints,
        {.device = lengths.device(), .stream = stream, .workspace = nullptr, .sm_margin = 0});
  }
}

}  // namespace pagewarp
