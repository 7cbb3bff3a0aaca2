// The operator behind `quantise_queries`.
#include "indexer/quantise_queries.hpp"

#include <utility>

#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

constexpr const char* kSchema =
    "quantise_queries(Tensor q, Tensor weights, Tensor positions, Tensor cos_sin, "
    "bool interleaved, float weight_scale) -> (Tensor, Tensor)";

TorchTensor allocate_as(Tensor& view, DType dtype) {
  view.dtype = dtype;
  return allocate(view = contiguous_like(view));
}

void quantise_queries_op(Stack& stack) {
  const TorchTensor q = stack.take_tensor();
  const TorchTensor weights = stack.take_tensor();
  TorchTensor positions = stack.take_tensor();
  const TorchTensor cos_sin = stack.take_tensor();
  indexer::QuantiseQueriesArgs args{.q = view_of(q, "q"),
                                    .weights = view_of(weights, "weights"),
                                    .positions = gapless_view_of(positions, "positions"),
                                    .cos_sin = view_of(cos_sin, "cos_sin"),
                                    .interleaved = stack.take<bool>(),
                                    .weight_scale = static_cast<float>(stack.take<double>())};
  Tensor codes_view = args.q;
  Tensor scaled_view = args.weights;
  TorchTensor codes = allocate_as(codes_view, DType::float8_e4m3);
  TorchTensor scaled = allocate_as(scaled_view, DType::float32);
  args.codes = codes_view.data;
  args.scaled_weights = static_cast<float*>(scaled_view.data);
  indexer::quantise_queries(args, current_stream(args.q.device));
  stack.give_tensor(std::move(codes));
  stack.give_tensor(std::move(scaled));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) { library.def(kSchema); }

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("quantise_queries", boxed<quantise_queries_op>);
}

}  // namespace pagewarp::binding
