// The arguments that every operator of the expert layer starts with.
#pragma once

#include <optional>
#include <utility>

#include "pagewarp/moe.hpp"
#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {

/// A router's `topk` often leaves a slice or a transpose, and these are small enough to copy.
inline Tensor contiguous_view_of(TorchTensor& matrix, const char* name) {
  Tensor view = view_of(matrix, name);
  if (view.rank != 2) return view;
  const auto [rows, columns] = std::pair(view.shape[0], view.shape[1]);
  const bool has_gaps =
      (columns > 1 && view.strides[1] != 1) || (rows > 1 && view.strides[0] != columns);
  if (has_gaps) {
    view = contiguous_like(view);
    copy_to_layout(matrix, view);
  }
  return view;
}

/// The members take them from the stack in this order.
struct LayerArguments {
  static constexpr const char* kSchema =
      "Tensor x, Tensor gate_up, Tensor? gate_up_scale, Tensor down, Tensor? down_scale, "
      "Tensor ids, Tensor weights, Tensor? gate_up_bias, Tensor? down_bias, Tensor? expert_map, "
      "int format, bool interleaved, int activation, float? limit, bool batch_invariant, "
      "int sm_margin";

  Stack* stack;
  TorchTensor x = stack->take_tensor();
  TorchTensor gate_up = stack->take_tensor();
  TorchTensor gate_up_scale = stack->take_optional_tensor();
  TorchTensor down = stack->take_tensor();
  TorchTensor down_scale = stack->take_optional_tensor();
  TorchTensor ids = stack->take_tensor();
  TorchTensor weights = stack->take_tensor();
  TorchTensor gate_up_bias = stack->take_optional_tensor();
  TorchTensor down_bias = stack->take_optional_tensor();
  TorchTensor expert_map = stack->take_optional_tensor();
  WeightFormat format{saturated(stack->take<int64_t>())};
  bool interleaved = stack->take<bool>();
  Gating activation{saturated(stack->take<int64_t>())};
  std::optional<double> limit = stack->take<std::optional<double>>();
  bool batch_invariant = stack->take<bool>();
  int32_t sm_margin = saturated(stack->take<int64_t>());

  MoeArgs views() {
    return {.x = view_of(x, "x"),
            .gate_up = {.format = format,
                        .data = view_of(gate_up, "gate_up"),
                        .scale = view_of(gate_up_scale, "gate_up.scale"),
                        .interleaved = interleaved},
            .down = {.format = format,
                     .data = view_of(down, "down"),
                     .scale = view_of(down_scale, "down.scale")},
            .ids = contiguous_view_of(ids, "ids"),
            .weights = contiguous_view_of(weights, "weights"),
            .gate_up_bias = view_of(gate_up_bias, "gate_up_bias"),
            .down_bias = view_of(down_bias, "down_bias"),
            .expert_map = gapless_view_of(expert_map, "expert_map"),
            .activation = activation,
            .limit = limit,
            .batch_invariant = batch_invariant,
            .sm_margin = sm_margin};
  }
};

}  // namespace pagewarp::binding
