#include "attention/sm90/choice.hpp"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>
#include <numeric>

#include "attention/problem/sequence.hpp"
#include "attention/sm90/common/narrowest_shape.hpp"
#include "attention/sm90/common/split_merge_batch.hpp"
#include "attention/sm90/decode/shapes.hpp"
#include "attention/sm90/general/shapes.hpp"
#include "attention/sm90/short/shapes.hpp"
#include "attention/sm90/single/shape.hpp"
#include "runtime/long_runs.hpp"

namespace pagewarp::gpu::fwd {
namespace {

/// A warp issues boxes one after another, and with fewer rows than this cannot keep up.
constexpr int kMinBoxRows = 8;

/// A cluster idles one CTA on a sequence's odd tile, and both walk the keys of either. Shared loads
/// win that back on sequences of at least this many tiles.
constexpr int kMinTilesForClusters = 16;

/// Twice what it takes to saturate HBM. The merge kernel gets the rest.
constexpr int kStreamingSms = 128;

/// The tallest box that PagedTmaLoader's conditions allow whatever the lengths are, or 0.
int tallest_box(const Problem& problem, int block_keys) {
  if (!problem.k.has_rows()) return 0;  // No descriptor can be empty.
  if (problem.padding) return 0;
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

/// Whether a cluster would waste nothing: every tile has a partner that sees nearly the same keys.
bool tiles_pair_up(const Problem& problem, const general::Shape& shape) {
  const int tiles = ceil_div(expected_rows(problem), shape.tile_rows());
  const bool within_a_block = 2 * shape.tile_rows() <= shape.block_keys * problem.group.value();
  return expects_equal_queries(problem) && tiles % 2 == 0 &&
         (within_a_block || problem.mask.hides_nothing());
}

/// Of a sequence. For a cache it is only a bound.
int64_t expected_keys(const Problem& problem) {
  if (problem.keys.packing != Packing::packed) return problem.keys.capacity;
  return problem.k.tokens() / std::max(problem.batch, 1);
}

/// Tall tiles have fewer loads to share, so a pair may waste only half as much. Under a mask its
/// tiles' keys differ by a tile's tokens, which only a gather's cost outweighs.
bool tall_clusters_pay(const Problem& problem, const general::Shape& shape, int64_t mean_rows) {
  constexpr int64_t kLeastRows = int64_t{2} * kMinTilesForClusters * general::kTallRows;
  if (mean_rows < kLeastRows) return false;
  if (problem.mask.hides_nothing() || tallest_box(problem, shape.block_keys) == 0) return true;
  const int group = problem.group.value();
  const int64_t seen =
      std::min<int64_t>(expected_keys(problem) - mean_rows / group / 2, problem.mask.left);
  return seen * group >= kLeastRows;
}

bool clusters_pay(const Problem& problem, const general::Shape& shape) {
  const int64_t rows = problem.q.tokens() * problem.group.value();
  const int sequences = problem.prefix.is_this_pass ? 1 : problem.batch;
  // A pair of tiles would walk the blocks of either, which costs more than shared loads save.
  if (problem.custom) return false;
  // The widest heads have tiles of only 64 rows, and loads that cost as much as the products.
  if (shape.splits_columns()) return rows > int64_t{shape.tile_rows()} * sequences;
  if (shape.is_tall()) {
    return tall_clusters_pay(problem, shape, rows / std::max(sequences, 1));
  }
  return rows / shape.tile_rows() >= int64_t{kMinTilesForClusters} * sequences ||
         tiles_pair_up(problem, shape);
}

enum class Tiles { ordinary, tall };

/// A row's bits depend on the size of the blocks, so batch invariance keeps to one. ALiBi and
/// dropout cost more in small blocks. Without GQA a tall tile has so many tokens that it would walk
/// much of what a custom mask hides.
bool allows_tall_tiles(const Problem& problem) {
  if (problem.batch_invariant || problem.alibi || problem.dropout) return false;
  if (problem.padding) return false;  // Their producers have too few registers for an OddGather.
  return !problem.custom || problem.group.value() > 1;
}

/// With fewer rounds of tall tiles, the last one wastes more than they save. A whole prompt's tiles
/// differ in cost, which levels the finish. Those of a chunk over earlier keys are all alike.
int least_tall_rounds(const Problem& problem) {
  if (problem.custom) return 2;  // Their smaller blocks also follow the mask's edges more closely.
  const int64_t queries = expected_rows(problem) / problem.group.value();
  return problem.mask.hides_nothing() || expected_keys(problem) >= 2 * queries ? 8 : 4;
}

Tiles choose_tiles(const Problem& problem, int sms) {
  constexpr double kTallCost = 1.44;  // In ordinary tiles over the same keys.
  if (!allows_tall_tiles(problem)) return Tiles::ordinary;
  const int rows = expected_rows(problem);
  if (rows <= general::kOrdinaryRows) return Tiles::ordinary;
  const int64_t tiles = problem.q.tokens() * problem.q.heads / general::kTallRows;
  // One tile reads the keys once in place of twice, but stream-K's splits of it are costly.
  if (rows <= general::kTallRows)
    return 3 * tiles >= int64_t{4} * sms ? Tiles::tall : Tiles::ordinary;
  const bool pads_more =
      expects_equal_queries(problem) &&
      kTallCost * ceil_div(rows, general::kTallRows) >= ceil_div(rows, general::kOrdinaryRows);
  return tiles / sms >= least_tall_rounds(problem) && !pads_more ? Tiles::tall : Tiles::ordinary;
}

bool has_late_keys(const Problem& problem, const general::Shape& shape) {
  // A few tiles that each walk a long cache drift apart, and get its keys from HBM.
  constexpr int kFewTiles = 3;
  constexpr int kLongCacheBlocks = 16;
  const int tiles = ceil_div(expected_rows(problem), shape.tile_rows());
  if (tiles <= 1) return true;
  if (clusters_pay(problem, shape)) return tallest_box(problem, shape.block_keys) == 0;
  return tiles <= kFewTiles && problem.keys.packing == Packing::separate &&
         problem.keys.capacity >= kLongCacheBlocks * shape.block_keys;
}

/// Prompts leave half of L2 to their queries and results, and to the section before. In a ragged
/// batch the tile queue itself leaves room, by how much stream-K there is.
int l2_bytes_for_keys(const Problem& problem, const Hardware& hardware) {
  return hardware.common_l2_bytes() / (expects_equal_queries(problem) ? 2 : 1);
}

/// HBM is up to 7% faster when a token's heads, which lie side by side, are read at the same time.
/// Head groups leave the remainder of the SMs out of stream-K, so they stay small on few SMs.
int head_group_size(const Problem& problem, int sms) {
  constexpr int kLargestHeadGroup = 8;
  constexpr int kSmsPerIdleOne = 16;
  if (problem.k.head_stride > problem.k.token_stride && problem.k.page_size > 1) return 1;
  int head_group = std::gcd(problem.k.heads, kLargestHeadGroup);
  while (sms % head_group * kSmsPerIdleOne > sms) head_group /= 2;
  return head_group;
}

/// Only MLA's states are large enough to be worth avoiding. Batch invariance has cuts of its own.
int saturating_sms(const Problem& problem, const Hardware& hardware, int sms) {
  constexpr int kSmGbPerS = 45;  // Of HBM's peak, that the MLA loop can take in.
  if (!problem.is_latent() || problem.fp8_cache || problem.batch_invariant) return 0;
  const int saturating = std::min(ceil_div(hardware.hbm_gb_per_s, kSmGbPerS), sms);
  // A small batch has few states, and its splits also share out the loading of its first keys.
  return int64_t{2} * problem.batch * problem.k.heads < saturating ? 0 : saturating;
}

/// Merging in the last CTA saves up to 1 us if its warps each have one row and one batch of splits,
/// and loses as much with more. A second launch also costs the host 3 us, unless a graph replays
/// it.
Merger choose_merger(const Problem& problem, const Schedule& schedule, Submission submission) {
  constexpr int kTileRowsPerWarp = 16;
  const Tiling& tiling = schedule.tiling;
  const bool few_rows = expected_rows(problem) <= tiling.rows / kTileRowsPerWarp;
  const bool pays = submission == Submission::eager || expects_few_splits(problem, schedule);
  return few_rows && pays && tiling.cluster_size == 1 ? Merger::last_cta : Merger::kernel;
}

/// A row of one kernel's table, and its tiles with no cluster, head group or cache.
struct Row {
  Kernel kernel;
  int index;
  Tiling tiling;
};

Row general_row(const Problem& problem, Tiles tiles = Tiles::ordinary) {
  const int index = narrowest_shape(general::kShapes, problem, [&](const general::Shape& shape) {
    if (shape.is_tall()) return tiles == Tiles::tall;
    return shape.calls != general::Serves::late_keys || has_late_keys(problem, shape);
  });
  const general::Shape& shape = general::kShapes.at(index);
  Tiling tiling{.rows = shape.tile_rows(),
                .keys = shape.block_keys,
                .longest_segment = run_steps(problem.dtype == DType::bfloat16, shape.block_keys)};
  if (shape.is_tall()) tiling.shortest_split *= 2;  // Their blocks have half the keys.
  return {Kernel::general, index, tiling};
}

Row row_for(const Problem& problem, Tiles tiles) {
  constexpr int kSplitsPerBlock = 11;  // 16 splits take 0.9 us, and a block from L2 0.6 us.
  const int index = narrowest_shape(decode::kShapes, problem);
  if (index == std::ssize(decode::kShapes)) return general_row(problem, tiles);
  return {Kernel::decode,
          index,
          {.rows = decode::kTileRows,
           .keys = decode::kShapes.at(index).block_keys,
           .splits_per_block = kSplitsPerBlock}};
}

Cascade cascade_on(const Problem& problem, Kernel kernel, int shape, const Schedule& schedule,
                   int ctas) {
  if (kernel != Kernel::decode) return {};
  return make_cascade(problem, schedule, decode::kShapes.at(shape).shared_rows(), ctas);
}

std::string describe_work(const Choice& choice) {
  const auto widths = [](int keys, int values) {
    return ", widths " + std::to_string(keys) + "/" + std::to_string(values);
  };
  const std::string over_fp8 = " over an FP8 cache";
  if (choice.kernel == Kernel::decode) {
    const decode::Shape& shape = decode::kShapes.at(choice.shape);
    return "decode" + (shape.cache == decode::Cache::fp8 ? over_fp8 : "") +
           widths(shape.width, shape.width);
  }
  const general::Shape& shape = general::kShapes.at(choice.shape);
  std::string work = "prefill and decode";
  if (choice.schedule.route == Route::stream_k) work = "decode";
  if (choice.schedule.route == Route::tile_queue) work = "prefill";
  if (shape.form == general::Form::fp8) work += over_fp8;
  if (shape.form == general::Form::fp8_latent) work += " over an FP8 latent cache";
  if (shape.form == general::Form::latent) work += " over a latent cache";
  if (shape.is_flex()) work += " with a custom mask, ALiBi, dropout or an odd width";
  return work + widths(shape.head_dim, shape.value_dim);
}

}  // namespace

int prefix_block_keys(const Problem& problem) {
  // The second pass's start costs about as much as reading this from HBM.
  constexpr int64_t kLeastSavedBytes = int64_t{128} << 20;
  const int64_t key_bytes =
      int64_t{problem.k.heads} * (problem.k.width + problem.v.width) * (problem.fp8_cache ? 1 : 2);
  const int64_t saved_keys = int64_t{problem.batch - 1} * problem.prefix.promised;
  const bool pays = saved_keys > (kLeastSavedBytes - 1) / std::max<int64_t>(key_bytes, 1);
  return pays ? general_row(problem).tiling.keys : std::numeric_limits<int>::max();
}

int list_capacity(const Problem& problem) {
  // Batch invariance needs the blocks in their own order.
  if (!problem.custom || problem.batch_invariant) return 0;
  const int keys = std::min(problem.custom.keys, problem.keys.capacity);
  const Tiles smallest_blocks = allows_tall_tiles(problem) ? Tiles::tall : Tiles::ordinary;
  return std::max(ceil_div(keys, general_row(problem, smallest_blocks).tiling.keys), 1);
}

size_t most_state_bytes(const Problem& problem) {
  size_t bytes = 0;
  const auto hold = [&](const Problem& pass, Tiles tiles) {
    const Row row = row_for(pass, tiles);
    const Schedule schedule = make_schedule(pass, row.tiling, 1);
    bytes = std::max({bytes, schedule.state_bytes(),
                      cascade_on(pass, row.kernel, row.index, schedule, 1).bytes(pass)});
  };
  const auto make_room_for = [&](int hint) {
    Problem hinted = problem;
    hinted.max_queries = hint;
    for_each_pass(hinted, prefix_block_keys(hinted), [&](const Problem& pass) {
      hold(pass, Tiles::ordinary);
      if (allows_tall_tiles(pass) && expected_rows(pass) > general::kOrdinaryRows)
        hold(pass, Tiles::tall);
    });
  };
  make_room_for(kMaxTokens);
  if (problem.prefix.tree != nullptr) make_room_for(1);
  return bytes;
}

bool folds_write(const Problem& problem, const CacheWrite& write) {
  return single::serves(problem) && write.tokens <= single::kMaxNewTokens &&
         problem.k.tokens() <= INT32_MAX;
}

Cascade cascade_for(const Problem& problem, const Choice& choice) {
  return cascade_on(problem, choice.kernel, choice.shape, choice.schedule, choice.sms);
}

Choice choose(const Problem& problem, const Hardware& hardware, int margin, Submission submission) {
  int sms = std::min(hardware.sms - margin, kMaxSms);
  auto [kernel, shape, tiling] = row_for(problem, choose_tiles(problem, sms));
  const int box_rows = tallest_box(problem, tiling.keys);

  const bool decodes = kernel == Kernel::decode;
  const bool in_clusters = !decodes && sms > 1 &&
                           clusters_pay(problem, general::kShapes.at(shape)) &&
                           (box_rows > 0 || general::kShapes.at(shape).can_share_gathers());
  const LoadPath gather = in_clusters ? LoadPath::cluster_gather : LoadPath::gather;
  tiling.cluster_size = in_clusters ? 2 : 1;
  if (expected_rows(problem) <= tiling.rows && sms > kStreamingSms) sms = kStreamingSms;
  tiling.head_group = in_clusters ? 1 : head_group_size(problem, sms);
  tiling.saturating_clusters = saturating_sms(problem, hardware, sms / tiling.cluster_size);
  tiling.cached_keys = l2_bytes_for_keys(problem, hardware) /
                       ((problem.k.width + problem.v.width) * (problem.fp8_cache ? 1 : 2));

  const Schedule schedule = make_schedule(problem, tiling, sms / tiling.cluster_size);
  if (single::serves(problem)) {
    kernel = Kernel::single;
  } else if (short_seq::serves(problem, hardware.sms, margin) &&
             short_seq::suits_forward(problem)) {
    kernel = Kernel::short_seq;
  }
  return {.kernel = kernel,
          .shape = shape,
          .path = box_rows > 0 ? LoadPath::tma : gather,
          .box_rows = box_rows,
          .merger = decodes ? Merger::last_cta : choose_merger(problem, schedule, submission),
          .has_margin = margin > 0,
          .sms = hardware.sms - margin,
          .schedule = schedule};
}

std::string describe(const Choice& choice) {
  using std::to_string;
  if (choice.kernel == Kernel::single) return "mma.sync decode of one sequence, direct loads";
  if (choice.kernel == Kernel::short_seq) return "wgmma short sequences, packed into tiles of 64";
  const Tiling& tiling = choice.schedule.tiling;
  std::string text = "wgmma " + describe_work(choice) + ", tiles of " + to_string(tiling.rows) +
                     " x " + to_string(tiling.keys) + ", ";
  if (choice.path == LoadPath::gather) return text + "cp.async gather";
  if (choice.path == LoadPath::cluster_gather) return text + "cp.async gather, in halves";
  text += "TMA boxes of " + to_string(choice.box_rows) + " rows";
  return tiling.cluster_size > 1 ? text + ", multicast" : text;
}

}  // namespace pagewarp::gpu::fwd
