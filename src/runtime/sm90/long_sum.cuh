// A sum over more terms than the tensor cores should add up on their own (long_runs.hpp).
//
// A run's end is rare, so the total of the runs lies in local memory. It takes no registers and no
// workspace, and the result depends on nothing but the terms.
#pragma once

#include "pagewarp/device/fragment.cuh"
#include "runtime/long_runs.hpp"

namespace pagewarp::gpu {

/// How far a sum has come. Runs end at fixed step numbers, so leading or trailing steps that add
/// only zeros change no bit.
struct Steps {
  int first;
  int next;
};

/// Make it a variable of its own. As a member it would take its whole object out of the registers.
template <int kColumns, int kRunSteps>
class LongSum {
  static_assert(std::has_single_bit(unsigned{kRunSteps}));

 public:
  /// The first step from `step` on that begins a run.
  PAGEWARP_DEVICE static int next_run(int step) { return (step + kRunSteps - 1) & -kRunSteps; }

  PAGEWARP_DEVICE static bool has_runs(Steps steps) {
    return next_run(steps.first + 1) < steps.next;
  }

  PAGEWARP_DEVICE static bool ends_run(Steps steps) {
    return ((steps.next & (kRunSteps - 1)) == 0) & (steps.next != steps.first);
  }

  /// Takes `sums` if a run ends here, and the next product must then start from zero. No product
  /// may be in flight.
  [[nodiscard]] PAGEWARP_DEVICE bool set_aside(Steps steps, const Accumulator<kColumns>& sums) {
    if (!ends_run(steps)) return false;
    if (!has_runs(steps)) change_each([](float4) { return float4{}; });
    add(sums);
    return true;
  }

  /// Multiplies what has been set aside, in each of the thread's two rows.
  PAGEWARP_DEVICE void scale(Steps steps, float upper, float lower) {
    if (!has_runs(steps)) return;
    change_each(
        [&](float4 x) { return float4{x.x * upper, x.y * upper, x.z * lower, x.w * lower}; });
  }

  /// After the last step of a sum that has runs.
  PAGEWARP_DEVICE void finish(Accumulator<kColumns>& sums) {
    add(sums);
    PAGEWARP_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const auto [x, y, z, w] = total_[i];
      sums.values[4 * i] = x;
      sums.values[4 * i + 1] = y;
      sums.values[4 * i + 2] = z;
      sums.values[4 * i + 3] = w;
    }
  }

 private:
  static constexpr int kQuads = Accumulator<kColumns>::kValues / 4;
  static constexpr int kStagedQuads = 4;

  template <class Change>
  PAGEWARP_DEVICE void change_each(Change change) {
#pragma unroll 1
    for (int i = 0; i < kQuads; ++i) total_[i] = change(total_[i]);
  }

  /// The sums pass through memory, so that the loop that loads can stay rolled. ptxas would load
  /// more of an unrolled one at once than the widest kernels have registers for.
  PAGEWARP_DEVICE void add(const Accumulator<kColumns>& sums) {
    PAGEWARP_UNROLL
    for (int first = 0; first < kQuads; first += kStagedQuads) {
      PAGEWARP_UNROLL
      for (int i = 0; i < kStagedQuads; ++i) {
        const float* four = &sums.values[4 * (first + i)];
        staged_[i] = {four[0], four[1], four[2], four[3]};
      }
#pragma unroll 1
      for (int i = 0; i < kStagedQuads; ++i) {
        const auto [x, y, z, w] = staged_[i];
        float4& total = total_[first + i];
        total = {total.x + x, total.y + y, total.z + z, total.w + w};
      }
    }
  }

  float4 staged_[kStagedQuads];
  float4 total_[kQuads];
};

}  // namespace pagewarp::gpu
