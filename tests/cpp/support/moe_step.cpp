#include "moe_step.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "random.hpp"
#include "runtime/cpu/elements.hpp"

namespace pagewarp::test {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr int kGapElements = 8;
constexpr uint8_t kFill = 0xff;

/// In the order in which they lie in memory.
auto tensors_of(MoeBackwardArgs& args) {
  MoeArgs& layer = args.forward;
  return std::array{&layer.x,
                    &layer.gate_up.data,
                    &layer.down.data,
                    &layer.weights,
                    &layer.gate_up_bias,
                    &layer.down_bias,
                    &args.grad_out,
                    &layer.ids,
                    &layer.out,
                    &layer.preactivation,
                    &args.grad_x,
                    &args.grad_gate_up,
                    &args.grad_down,
                    &args.grad_weights,
                    &args.grad_gate_up_bias,
                    &args.grad_down_bias};
}

/// Calls `visit(address)` for each element of a tensor of rank 2 or 3.
template <class Visit>
void for_each_element(const Tensor& tensor, Visit visit) {
  if (!tensor) return;
  const int last = tensor.rank - 1;
  for (int64_t matrix = 0; matrix < (last == 2 ? tensor.shape[0] : 1); ++matrix) {
    for (int64_t row = 0; row < tensor.shape[last - 1]; ++row) {
      const int64_t first = matrix * tensor.strides[0] + row * tensor.strides[last - 1];
      for (int64_t i = first; i < first + tensor.shape[last]; ++i) {
        visit(static_cast<uint8_t*>(tensor.data) + i * element_bytes(tensor.dtype));
      }
    }
  }
}

void fill_inputs(const MoeBackwardArgs& args, int experts) {
  Random random(0);
  const auto fill = [&](const Tensor& tensor, float step) {
    for_each_element(tensor, [&](uint8_t* element) {
      const float value = step * static_cast<float>(random.between(-64, 64));
      cpu::write_element(element, tensor.dtype, 0, value);
    });
  };
  const MoeArgs& layer = args.forward;
  for (const Tensor& tensor :
       {layer.x, layer.weights, layer.gate_up_bias, layer.down_bias, args.grad_out}) {
    fill(tensor, 0x1p-6F);
  }
  for (const Tensor& tensor : {layer.gate_up.data, layer.down.data}) fill(tensor, 0x1p-8F);
  int route = 0;
  for_each_element(layer.ids, [&](uint8_t* element) {
    const int32_t drawn =
        ++route % 7 == 0 ? random.pick({-1, experts}) : random.between(1, experts - 1);
    const int32_t id = drawn == 1 ? 0 : drawn;
    std::memcpy(element, &id, sizeof id);
  });
}

}  // namespace

MoeStep::MoeStep(const StepShape& shape) : bytes(kGuardBytes, kFill) {
  using enum Rows;
  const auto [tokens, choices, experts, hidden, inner, dtype] = shape;
  const int64_t gates = int64_t{2} * inner;
  const auto place_differentiable = [&](std::array<Tensor*, kMoeGradients.size()> tensors) {
    *tensors[0] = place(dtype, {tokens, hidden}, apart);
    *tensors[1] = place(dtype, {experts, gates, hidden}, apart);
    *tensors[2] = place(dtype, {experts, hidden, inner}, apart);
    *tensors[3] = place(DType::float32, {tokens, choices}, contiguous);
    *tensors[4] = place(dtype, {experts, gates}, contiguous);
    *tensors[5] = place(DType::float32, {experts, hidden}, contiguous);
  };
  MoeArgs& layer = layout_.forward;
  place_differentiable({&layer.x, &layer.gate_up.data, &layer.down.data, &layer.weights,
                        &layer.gate_up_bias, &layer.down_bias});
  layout_.grad_out = place(dtype, {tokens, hidden}, apart);
  layer.ids = place(DType::int32, {tokens, choices}, contiguous);
  layer.out = place(dtype, {tokens, hidden}, apart);
  layer.preactivation = place(dtype, {int64_t{tokens} * choices, gates}, contiguous);
  place_differentiable({&layout_.grad_x, &layout_.grad_gate_up, &layout_.grad_down,
                        &layout_.grad_weights, &layout_.grad_gate_up_bias,
                        &layout_.grad_down_bias});
  fill_inputs(args(), experts);
  untouched_ = bytes;
}

Tensor MoeStep::place(DType dtype, std::initializer_list<int64_t> shape, Rows rows) {
  Tensor tensor{.dtype = dtype, .rank = static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  int64_t span = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = span;
    span = span * tensor.shape[axis] + (rows == Rows::apart ? kGapElements : 0);
  }
  offsets_.push_back(bytes.size());
  // The next tensor is aligned to 16 bytes, and to no more than it happens to be.
  bytes.resize(bytes.size() + (span * element_bytes(dtype) + 15) / 16 * 16 + kGuardBytes, kFill);
  return tensor;
}

MoeBackwardArgs MoeStep::args_at(uint8_t* start, Device device) const {
  MoeBackwardArgs args = layout_;
  auto offset = offsets_.begin();
  for (Tensor* tensor : tensors_of(args)) {
    tensor->data = start + *offset++;
    tensor->device = device;
  }
  return args;
}

bool MoeStep::wrote_only(const MoeBackwardArgs& call) const {
  std::vector<uint8_t> rest = bytes;
  const auto blank = [&](const Tensor& result) {
    for_each_element(result, [&](const uint8_t* element) {
      std::fill_n(rest.begin() + (element - bytes.data()), element_bytes(result.dtype), kFill);
    });
  };
  blank(call.forward.out);
  blank(call.forward.preactivation);
  for (const auto gradient : kMoeGradients) blank(call.*gradient);
  return rest == untouched_;
}

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values;
  for_each_element(tensor, [&](const uint8_t* element) {
    values.push_back(cpu::read_element(element, tensor.dtype, 0));
  });
  return values;
}

double relative_error(const Tensor& got, const Tensor& want) {
  const std::vector<float> ours = values_of(got);
  const std::vector<float> theirs = values_of(want);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < theirs.size(); ++i) {
    error += std::pow(ours[i] - theirs[i], 2);
    size += std::pow(theirs[i], 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

}  // namespace pagewarp::test
