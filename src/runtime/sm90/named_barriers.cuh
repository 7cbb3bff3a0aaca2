// The ids of a CTA's 16 named barriers (`bar.sync`). Two uses of one id would hang or let a warp
// through early, so every kernel takes its ids from here.
#pragma once

namespace pagewarp::gpu {

/// For a kernel that sets a ping-pong barrier aside for each of `kPingPongConsumers` warpgroups.
template <int kPingPongConsumers>
struct NamedBarriers {
  enum Id : int {
    kWholeCta = 0,  ///< `__syncthreads` uses it too.
    kPingPong = 1,  ///< Plus the consumer whose turn it is.
    /// Where consumers synchronise among themselves. If several warpgroups do so separately, each
    /// adds its index.
    kConsumerSync = kPingPong + kPingPongConsumers,
    /// Plus a consumer's index, in a kernel whose consumers also meet at `kConsumerSync`.
    kOwnSync = kConsumerSync + 1,
  };
};

}  // namespace pagewarp::gpu
