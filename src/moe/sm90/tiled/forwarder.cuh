// The forwarder warp: a gather's stand-in for multicast. When the loaders' copies have landed, it
// makes them visible to the tensor cores, and sends this CTA's share of the tokens to its partner
// in bulk. That halves the reads from L2, and the small writes that slow the products down.
#pragma once

#include "moe/sm90/tiled/token_sources.cuh"
#include "runtime/sm90/partner.cuh"

namespace pagewarp::experts::tiled {

template <class Config>
PAGEWARP_DEVICE void forward_tokens(const Params& params, SharedMemory<Config>& shared) {
  using Layout = typename Config::TokenStage::Layout;
  const bool sends = params.gathers() && params.cluster_size > 1;
  RingPosition<Config::kStages> next;
  shared.queue.for_each([&](const Tile& tile) {
    const int height = uniform(tile.height);
    const Range lines = GatherLanes::share(params, Config::kSumsPlaces ? Config::kDepth : height);
    const int panels = !sends ? 0 : Config::kSumsPlaces ? height / Layout::kPanelWidth : 1;
    const int bytes = lines.size() * kLineBytes;
#pragma unroll 1
    for (int left = uniform(tile.blocks); left > 0; --left, next.advance()) {
      shared.landed[next.stage].wait(next.parity);
      fence_tile_writes();
      if (ptx::elect_one()) {
        Barrier& full = shared.pipeline.full[next.stage];
        const uint32_t own = shared.tokens[next.stage][0].address + lines.begin * kLineBytes;
#pragma unroll 1
        for (int panel = 0; panel < panels; ++panel) {
          gpu::send_to_partner(own + panel * Layout::kPanelBytes, bytes, full);
        }
        full.arrive_expecting(panels * bytes);  // The partner sends as much.
      }
      __syncwarp();
    }
  });
}

}  // namespace pagewarp::experts::tiled
