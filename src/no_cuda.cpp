// The GPU back end of a build without the CUDA toolkit: it refuses every call.
#include "attention/sm90/backward.hpp"
#include "attention/sm90/forward.hpp"
#include "attention/sm90/sparse.hpp"
#include "gemm/sm90/grouped_mm.hpp"
#include "indexer/sm90/select_keys.hpp"
#include "moe/sm90/moe.hpp"
#include "rowwise/sm90/rowwise.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::gpu {
namespace {

[[noreturn]] void refuse_cuda_tensor(const char* name) {
  refuse(name,
         " is on a CUDA device, but pagewarp was built without CUDA; expected a CPU tensor, or a "
         "build with the CUDA toolkit 12.8 or later");
}

}  // namespace

size_t forward_workspace_bytes(const Problem& /*problem*/) { refuse_cuda_tensor("q"); }

void forward(const Problem& /*problem*/, const Launch& /*launch*/, const CacheWrite& /*write*/) {
  refuse_cuda_tensor("q");
}

std::string describe_forward(const Problem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("q");
}

size_t slots_workspace_bytes(const SparseProblem& /*problem*/) { refuse_cuda_tensor("q"); }

void attend_slots(const SparseProblem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("q");
}

size_t blocks_workspace_bytes(const Problem& /*problem*/) { refuse_cuda_tensor("q"); }

void attend_blocks(const Problem& /*problem*/, const BlockLists& /*blocks*/,
                   const Launch& /*launch*/) {
  refuse_cuda_tensor("q");
}

std::string describe_blocks(const Problem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("q");
}

size_t select_keys_workspace_bytes(const indexer::Problem& /*problem*/) { refuse_cuda_tensor("q"); }

void select_keys(const indexer::Problem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("q");
}

void quantise_queries(const indexer::QueryProblem& /*problem*/, Device /*device*/,
                      void* /*stream*/) {
  refuse_cuda_tensor("q");
}

size_t backward_workspace_bytes(const Problem& /*problem*/) { refuse_cuda_tensor("q"); }

void backward(const BackwardProblem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("q");
}

void copy_to_host(void* /*host*/, const void* /*source*/, size_t /*row_bytes*/, size_t /*rows*/,
                  size_t /*stride_bytes*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("an index tensor");
}

void zero_rows(void* /*target*/, size_t /*row_bytes*/, size_t /*rows*/, size_t /*stride_bytes*/,
               const Launch& /*launch*/) {
  refuse_cuda_tensor("a gradient");
}

void find_start_hints(const Problem& /*problem*/, int32_t* /*hints*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("seqused_k");
}

void find_prefixes(const Problem& /*problem*/, PrefixTree* /*tree*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("seqused_k");
}

void append(const AppendProblem& /*problem*/, Device /*device*/, void* /*stream*/) {
  refuse_cuda_tensor("k");
}

void merge(const MergeProblem& /*problem*/, std::span<const MergeOperand> /*parts*/,
           Device /*device*/, void* /*stream*/) {
  refuse_cuda_tensor("out");
}

size_t grouped_mm_workspace_bytes() { refuse_cuda_tensor("a"); }

void grouped_mm(const gemm::Problem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("a");
}

size_t moe_workspace_bytes(const experts::Problem& /*problem*/) { refuse_cuda_tensor("x"); }

void moe(const experts::Problem& /*problem*/, const Launch& /*launch*/) { refuse_cuda_tensor("x"); }

size_t moe_backward_workspace_bytes(const experts::BackwardProblem& /*problem*/) {
  refuse_cuda_tensor("x");
}

void moe_backward(const experts::BackwardProblem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("x");
}

void pack_experts(const experts::Packing& /*packing*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("data");
}

size_t packed_product_workspace_bytes(const experts::ProductProblem& /*problem*/) {
  refuse_cuda_tensor("a");
}

void packed_product(const experts::ProductProblem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor("a");
}

}  // namespace pagewarp::gpu
