#include "attention/prefill/choice.hpp"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "attention/prefill/shapes.hpp"
#include "plan/sequence.hpp"

namespace pagewarp::gpu::prefill {
namespace {

/// A warp issues boxes one after another, and with fewer rows than this cannot keep up.
constexpr int kMinBoxRows = 8;

/// A team idles one CTA on a sequence's odd tile, and both walk the keys of either. Multicast wins
/// that back only on sequences of at least this many tiles.
constexpr int kMinTilesToMulticast = 16;

constexpr int kElementBytes = 2;

static_assert(kShapes.back().head_dim == kMaxHeadDim && kShapes.back().value_dim == kMaxHeadDim);

int narrowest_shape(const Problem& problem) {
  const auto* shape = std::ranges::find_if(kShapes, [&](const Shape& candidate) {
    return candidate.head_dim >= problem.k.width && candidate.value_dim >= problem.v.width;
  });
  return static_cast<int>(shape - kShapes.begin());
}

/// The tallest box that PagedTmaLoader's conditions allow whatever the lengths are, or 0.
int tallest_box(const Problem& problem, int block_keys) {
  if (problem.k.pages == 0 || problem.k.page_size == 0) return 0;  // No descriptor can be empty.
  int rows = block_keys;
  if (problem.page_table.ids != nullptr) {
    if (problem.keys.left_pad != nullptr) return 0;  // Blocks would start anywhere in a page.
    rows = std::gcd(rows, problem.k.page_size);
  }
  // No box may have dead rows at both ends. So a chunk must start on a box's edge, and the keys
  // that a window leaves live, at least left + 1 of them, must not fit strictly inside a box.
  if (problem.mask.chunked) rows = std::gcd(rows, problem.mask.chunk.value());
  while (rows > problem.mask.left + 2 && rows % 2 == 0) rows /= 2;
  return rows % kMinBoxRows == 0 ? rows : 0;
}

}  // namespace

Choice choose(const Problem& problem, int sms, int l2_bytes) {
  const int index = narrowest_shape(problem);
  const Shape& shape = kShapes.at(index);
  const int box_rows = tallest_box(problem, shape.block_keys);

  const int64_t rows = int64_t{problem.q.pages} * problem.q.page_size * problem.group.value();
  const int64_t whole_tiles = rows / shape.tile_rows();
  const bool multicast =
      box_rows > 0 && sms > 1 && whole_tiles >= int64_t{kMinTilesToMulticast} * problem.batch;
  const int team = multicast ? 2 : 1;
  const int64_t most_tickets = (whole_tiles / team + sequence_count(problem)) * problem.k.heads;

  // L2 is two halves, and a line that SMs of both halves read is kept in each.
  const int cached_keys = l2_bytes / 2 / ((problem.k.width + problem.v.width) * kElementBytes);

  return {.shape = index,
          .path = box_rows > 0 ? LoadPath::tma : LoadPath::gather,
          .box_rows = box_rows,
          .tiling = {.rows = shape.tile_rows(),
                     .keys = shape.block_keys,
                     .team = team,
                     .cached_keys = cached_keys},
          .ctas = team * static_cast<int>(std::min<int64_t>(sms / team, most_tickets))};
}

std::string describe(const Choice& choice) {
  using std::to_string;
  const Shape& shape = kShapes.at(choice.shape);
  std::string text = "wgmma prefill, widths " + to_string(shape.head_dim) + "/" +
                     to_string(shape.value_dim) + ", tiles of " + to_string(shape.tile_rows()) +
                     " x " + to_string(shape.block_keys) + ", ";
  if (choice.path == LoadPath::gather) return text + "cp.async gather";
  text += "TMA boxes of " + to_string(choice.box_rows) + " rows";
  return choice.tiling.team > 1 ? text + ", multicast" : text;
}

}  // namespace pagewarp::gpu::prefill
