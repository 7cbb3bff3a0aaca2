// Cuts a group into tiles, and puts them in an order that suits the cache. Host and device.
//
// A cluster is one CTA, or two that share a tile's tokens and take neighbouring features. So a
// cluster never spans two groups. The tokens are cut evenly, and walked in bands:
//
//                  features ──►
//      tokens   |  0   3   6   9  |      Clusters that run at the same time cover a patch that is
//        │      |  1   4   7  10  |      about square, and read each other's lines from L2.
//        ▼      |  2   5   8  11  |
//               | 12  14  16  18  |
//               | 13  15  17  19  |
#pragma once

#include "gemm/problem/problem.hpp"
#include "gemm/sm90/shapes.hpp"

namespace pagewarp::gemm {

/// Elements in the 16 bytes at which a TMA box may start on a contiguous axis.
inline constexpr int kAlignedElements = 8;

/// A tile's height is a multiple of this. Contiguous tokens come in whole swizzle spans, and others
/// in whole swizzle periods for each CTA of a pair.
PAGEWARP_HOST_DEVICE constexpr int height_step(Major inputs) {
  return inputs == Major::row ? 16 : 64;
}

/// A run of tokens or depth that TMA reads from `origin` on. Up to 7 at its start belong to the
/// group before, where the axis is contiguous and the group's edge is not aligned.
struct Span {
  int origin;
  Range live;  ///< Counted from the origin.

  PAGEWARP_HOST_DEVICE static Span of(Range range, bool contiguous) {
    const int lead = contiguous && !range.empty() ? range.begin % kAlignedElements : 0;
    return {range.begin - lead, {lead, range.size() + lead}};
  }
};

/// One CTA's work. The second of a cluster may lie past the features, and then writes nothing.
struct Tile {
  Span tokens;
  Span depth;
  int height;
  int slab_features[kTileSlabs];  ///< The first of each slab, among the weights.
  int first_result;               ///< The first feature of `out`.
  bool streams_weights;           ///< L2 should drop them before any inputs.
  int later_in_run;               ///< Tiles that follow it under the same work id.
};

struct Tiling {
  int tile_tokens;
  int cluster_size;
  int band_tiles;  ///< At most.
  /// A group of up to this many tiles of tokens streams its weights.
  int streaming_tiles = 1;
  /// A shallow tile is multiplied sooner than the next is described. So a work id is a *run* of
  /// tiles along the features, which share their descriptors. It has two under this depth, and four
  /// under half of it.
  int run_depth = 0;
};

class GroupTiles {
 public:
  PAGEWARP_HOST_DEVICE GroupTiles(const Problem& problem, const Tiling& tiling,
                                  const Extents& extents)
      : problem_(problem),
        tiling_(tiling),
        extents_(extents),
        tokens_(Span::of(extents.tokens, problem.inputs.major == Major::column ||
                                             problem.out.major == Major::column)),
        token_tiles_(ceil_div(tokens_.live.end, tiling.tile_tokens)),
        feature_clusters_(ceil_div(extents.features, tiling.cluster_size * kTileFeatures)),
        run_log2_(run_log2(tiling, extents.depth.size())) {}

  /// Of runs of cluster tiles. A result that fits in memory has far fewer than 2^31.
  PAGEWARP_HOST_DEVICE int count() const { return token_tiles_ * feature_runs(); }

  /// The first tile of a run.
  PAGEWARP_HOST_DEVICE Tile at(int index, int rank) const {
    const int band = ceil_div(token_tiles_, ceil_div(token_tiles_, tiling_.band_tiles));
    const int first_in_band = index / (band * feature_runs()) * band;
    const int width = lesser(band, token_tiles_ - first_in_band);
    const int in_band = index - first_in_band * feature_runs();
    const int first_cluster = in_band / width << run_log2_;

    Tile tile{};
    place_tokens(tile, first_in_band + in_band % width);
    place_features(tile, first_cluster * tiling_.cluster_size + rank);
    tile.later_in_run = lesser(1 << run_log2_, feature_clusters_ - first_cluster) - 1;
    tile.depth = Span::of(extents_.depth, problem_.inputs.major == Major::row ||
                                              problem_.weights.major == Major::row);
    tile.streams_weights = token_tiles_ <= tiling_.streaming_tiles;
    return tile;
  }

  /// Moves a tile on to the next of its run.
  PAGEWARP_HOST_DEVICE static void advance(const Problem& problem, const Tiling& tiling,
                                           Tile& tile) {
    const int results = tiling.cluster_size * (problem.is_gated() ? kSlabFeatures : kTileFeatures);
    const bool halves = problem.activation == Activation::swiglu;
    tile.first_result += results;
    for (int& feature : tile.slab_features)
      feature += halves ? results : tiling.cluster_size * kTileFeatures;
    --tile.later_in_run;
  }

 private:
  PAGEWARP_HOST_DEVICE static int run_log2(const Tiling& tiling, int depth) {
    return (depth < tiling.run_depth ? 1 : 0) + (2 * depth < tiling.run_depth ? 1 : 0);
  }

  PAGEWARP_HOST_DEVICE int feature_runs() const {
    return ((feature_clusters_ - 1) >> run_log2_) + 1;
  }

  PAGEWARP_HOST_DEVICE void place_tokens(Tile& tile, int index) const {
    const int step = height_step(problem_.inputs.major);
    const int steps = ceil_div(tokens_.live.end, step);
    const int even = steps / token_tiles_;
    const int taller = steps - even * token_tiles_;
    const int first = (index * even + lesser(index, taller)) * step;
    tile.height = (even + (index < taller ? 1 : 0)) * step;
    tile.tokens = {
        tokens_.origin + first,
        {index == 0 ? tokens_.live.begin : 0, lesser(tokens_.live.end - first, tile.height)}};
  }

  /// Under SwiGLU by halves, one slab holds gates and the other their partners.
  PAGEWARP_HOST_DEVICE void place_features(Tile& tile, int index) const {
    const bool halves = problem_.activation == Activation::swiglu;
    tile.first_result = index * (problem_.is_gated() ? kSlabFeatures : kTileFeatures);
    tile.slab_features[0] = halves ? tile.first_result : index * kTileFeatures;
    tile.slab_features[1] =
        tile.slab_features[0] + (halves ? extents_.features / 2 : kSlabFeatures);
  }

  const Problem& problem_;
  const Tiling& tiling_;
  Extents extents_;
  Span tokens_;
  int token_tiles_;
  int feature_clusters_;
  int run_log2_;
};

}  // namespace pagewarp::gemm
