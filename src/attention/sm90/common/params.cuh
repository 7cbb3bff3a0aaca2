// What the general kernel and the decode kernel are given at run time.
#pragma once

#include <cuda_fp8.h>

#include <cstddef>

#include "attention/sm90/common/call.hpp"
#include "attention/sm90/common/logits.hpp"
#include "attention/sm90/common/row_state.cuh"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::fwd {

using Fp8 = __nv_fp8_e4m3;

struct Params {
  // The maps are set where their path is TMA.
  PagedTensorMap key_map;
  PagedTensorMap value_map;
  CUtensorMap query_map;
  CUtensorMap latent_query_map;
  CUtensorMap out_map;
  LoadPath path;
  LoadPath row_path;  ///< Of the queries and the output.
  Merger merger;
  bool has_margin;
  Problem problem;
  LogitMap logits;
  Schedule schedule;
  DevicePlan plan;
  States states;
};

template <class Tile>
PagedTensorMap cache_map(const PagedTensor& tensor, const Choice& choice) {
  if (choice.path != LoadPath::tma) return {};
  // A wider fetch of anything but the CTA's own row would come at the wrong time for its reader.
  // The decode kernel, with its few tiles in flight, is up to 5% slower even with that.
  const int64_t row_bytes = int64_t{tensor.width} * sizeof(typename Tile::View::Element);
  const bool is_own = (row_bytes | tensor.token_stride | tensor.head_stride) % 256 == 0;
  const bool is_wide = is_own && choice.kernel != Kernel::decode;
  return encode_paged_tensor_map<typename Tile::View>(
      tensor, choice.box_rows, is_wide ? L2Fetch::bytes_256 : L2Fetch::bytes_128);
}

/// With the rows going by gather.
template <class KeyTile, class ValueTile>
Params make_params(const Call& call) {
  const auto& [problem, choice, plan, stream] = call;
  return {.key_map = cache_map<KeyTile>(problem.k, choice),
          .value_map = cache_map<ValueTile>(problem.v, choice),
          .query_map = {},
          .latent_query_map = {},
          .out_map = {},
          .path = choice.path,
          .row_path = LoadPath::gather,
          .merger = choice.merger,
          .has_margin = choice.has_margin,
          .problem = problem,
          .logits = LogitMap::of(problem.scale, problem.softcap),
          .schedule = choice.schedule,
          .plan = plan,
          .states = States::of(problem, plan.states)};
}

PAGEWARP_DEVICE float descale_of(const Descale& descale, const WorkItem& item) {
  return descale.data == nullptr ? 1 : *descale.at(item.sequence.entry, item.kv_head);
}

/// The descales of one sequence and KV head, applied.
struct ItemScales {
  LogitMap logits;
  float values;
};

}  // namespace pagewarp::gpu::fwd
