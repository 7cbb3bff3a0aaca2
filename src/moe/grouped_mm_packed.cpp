// The grouped product by packed weights: check the call, then hand it to the back end of its
// device.
#include "pagewarp/grouped_mm_packed.hpp"

#include "gemm/validate.hpp"
#include "moe/cpu/packed_product.hpp"
#include "moe/problem/product_arguments.hpp"
#include "moe/sm90/moe.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {
namespace {

size_t workspace_bytes(const experts::ProductProblem& problem, Device device) {
  return device == kCpu || problem.rows == 0 ? 0 : gpu::packed_product_workspace_bytes(problem);
}

void validate_offsets(const experts::ProductProblem& problem, const gpu::Launch& launch) {
  const gemm::Problem groups{.ragged = gemm::Ragged::tokens,
                             .groups = problem.experts,
                             .tokens = problem.rows,
                             .ends = problem.ends};
  validate_group_offsets(groups, "rows of a", launch);
}

}  // namespace

size_t grouped_mm_packed_workspace_bytes(const PackedMmArgs& args) {
  return workspace_bytes(experts::make_product_without_out(args), args.a.device);
}

void grouped_mm_packed(const PackedMmArgs& args, Workspace workspace, void* stream) {
  const experts::ProductProblem problem = experts::make_product(args);
  const Device device = args.a.device;
  require_workspace(workspace, workspace_bytes(problem, device));
  const gpu::Launch launch{
      .device = device, .stream = stream, .workspace = workspace.data, .sm_margin = args.sm_margin};
  if (validates(device, args.validate)) validate_offsets(problem, launch);
  if (problem.rows == 0) return;
  if (device == kCpu) {
    cpu::packed_product(problem, cpu::best_instruction_set());
  } else {
    gpu::packed_product(problem, launch);
  }
}

}  // namespace pagewarp
