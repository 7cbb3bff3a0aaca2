// The kernel, load path, cluster and splits that the host chooses for an H100. No GPU is needed.
#include "attention/sm90/choice.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <string>
#include <tuple>

#include "attention/problem/arguments.hpp"
#include "attention/schedule/tile_queue.hpp"
#include "attention/sm90/decode/shapes.hpp"
#include "attention/sm90/general/shapes.hpp"
#include "attention/sm90/short/head_parts.hpp"
#include "attention/sm90/single/shape.hpp"
#include "support/random.hpp"

namespace pagewarp::gpu::fwd {
namespace {

using test::Random;

constexpr Hardware kH100{.sms = 132, .l2_bytes = 50 << 20, .hbm_gb_per_s = 3352};
constexpr int kDense = 0;
constexpr int kMlaDim = 576;

/// A call with packed queries. The default is a decode step of Llama 3 8B.
struct Step {
  int batch = 32;
  int queries = 1;
  int prompt = 0;  ///< The queries of one more sequence.
  int max_keys = 8192;
  int heads = 32;
  int kv_heads = 8;
  int dim = 128;
  int value_dim = dim;  ///< Unused with `kMlaDim`, whose values are the first columns of its keys.
  int page_size = 16;
  bool packed_keys = false;  ///< With `kDense`.
  bool heads_first = false;  ///< Within a page.
  bool left_pad = false;
  bool causal = true;
  int window = -1;
  int chunk = 0;
  bool fp8 = false;
  int prefix = 0;
  bool batch_invariant = false;
  int sm_margin = 0;
  Submission submission = Submission::eager;
};

/// Through the real checks. Neither they nor the choice read any memory.
Problem problem_of(const Step& step) {
  alignas(16) static constexpr std::array<char, 2048> kAnywhere{};
  const auto tensor = [](DType dtype, std::initializer_list<int64_t> shape) {
    return Tensor::contiguous(kAnywhere.data(), dtype, /*device=*/0, shape);
  };
  const int batch = step.batch + (step.prompt > 0 ? 1 : 0);
  const bool paged = step.page_size != kDense;
  const int slots = paged ? step.page_size : step.max_keys;
  const int pages = ceil_div(step.max_keys, slots);
  const auto cache = [&](int width) {
    Tensor result = tensor(step.fp8 ? DType::float8_e4m3 : DType::bfloat16,
                           {int64_t{batch} * pages, slots, step.kv_heads, width});
    if (step.heads_first) result.strides = {result.strides[0], width, int64_t{slots} * width, 1};
    return result;
  };
  AttentionArgs args{
      .q = tensor(DType::bfloat16, {step.batch * step.queries + step.prompt, step.heads, step.dim}),
      .k = cache(step.dim),
      .v = cache(step.dim == kMlaDim ? kMlaDim : step.value_dim),
      .cu_seqlens_q = tensor(DType::int32, {batch + 1}),
      .causal = step.causal,
      .window = {.left = step.window},
      .chunk = step.chunk,
      .max_seqlen_q = std::max(step.queries, step.prompt),
      .shared_prefix_len = step.prefix,
      .batch_invariant = step.batch_invariant};
  if (step.dim == kMlaDim) {
    args.v.shape[3] = kMaxHeadDim;
  } else {
    args.v.data = static_cast<char*>(args.v.data) + kVectorBytes;  // Not a view of `k`.
  }
  if (step.packed_keys) {
    args.k = tensor(DType::bfloat16, {int64_t{batch} * step.max_keys, step.kv_heads, step.dim});
    args.v = args.k;
    args.cu_seqlens_k = tensor(DType::int32, {batch + 1});
  }
  if (step.left_pad) args.cache_leftpad = tensor(DType::int32, {batch});
  if (paged) {
    args.page_table = tensor(DType::int32, {batch, pages});
    args.seqused_k = tensor(DType::int32, {batch});
  }
  return make_problem(args, Output::optional);
}

/// Calls `visit(pass, choice)` as `gpu::forward` would launch them.
template <class Visit>
void for_each_choice(const Step& step, Visit visit) {
  const Problem problem = problem_of(step);
  for_each_pass(problem, prefix_block_keys(problem), [&](const Problem& pass) {
    visit(pass, choose(pass, kH100, step.sm_margin, step.submission));
  });
}

void write_kernel(std::ostream& text, const Choice& choice) {
  if (choice.kernel == Kernel::decode) {
    const decode::Shape& shape = decode::kShapes.at(choice.shape);
    text << (shape.cache == decode::Cache::fp8 ? "decode fp8 " : "decode ") << shape.width;
  } else {
    constexpr std::array kForms{"plain", "fp8", "wide", "mla"};
    const general::Shape& shape = general::kShapes.at(choice.shape);
    text << kForms.at(static_cast<int>(shape.form)) << ' ' << shape.head_dim << '/'
         << shape.value_dim << (shape.calls == general::Serves::late_keys ? " late" : "");
  }
  text << ' ' << choice.schedule.tiling.rows << 'x' << choice.schedule.tiling.keys;
}

/// For each pass: the kernel, its widths and its tile | the load path, with the rows of a TMA box |
/// clusters x their size | the head group | the route, with the queue's most splits | the merger.
std::string summary(const Step& step) {
  constexpr std::array kPaths{"tma", "gather", "cluster_gather"};
  constexpr std::array kRoutes{"stream_k", "tile_queue", "both"};
  std::ostringstream text;
  for_each_choice(step, [&](const Problem& pass, const Choice& choice) {
    if (choice.kernel == Kernel::single || choice.kernel == Kernel::short_seq) {
      text << (choice.kernel == Kernel::single ? "single" : "short");
      return;
    }
    const Schedule& schedule = choice.schedule;
    write_kernel(text, choice);
    text << " | " << kPaths.at(static_cast<int>(choice.path));
    if (choice.box_rows > 0) text << ' ' << choice.box_rows;
    text << " | " << schedule.clusters << 'x' << schedule.tiling.cluster_size << " | "
         << schedule.tiling.head_group << " | " << kRoutes.at(static_cast<int>(schedule.route));
    if (schedule.queue_splits > 0) text << ' ' << schedule.queue_splits;
    text << " | " << (choice.merger == Merger::last_cta ? "last_cta" : "kernel");
    if (pass.prefix.is_this_pass) text << ", then ";
  });
  return text.str();
}

struct Case {
  Step step;
  const char* expected;
};

void expect_choices(std::initializer_list<Case> cases) {
  for (const Case& one : cases) {
    EXPECT_EQ(summary(one.step), one.expected) << "case " << &one - cases.begin();
  }
}

TEST(AttentionChoice, DecodeTakesTheNarrowestKernelThatFits) {
  expect_choices({
      {{}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.dim = 64}, "decode 64 16x128 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.dim = 72}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.dim = 192, .value_dim = 128},
       "decode 256 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.dim = 264}, "plain 320/320 128x48 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.dim = 512}, "wide 512/512 64x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.fp8 = true}, "decode fp8 128 16x128 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
  });
}

TEST(AttentionChoice, TheDecodeKernelHoldsSixteenRowsOfAnyGqaGroup) {
  expect_choices({
      {{.kv_heads = 32}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.heads = 28, .kv_heads = 4}, "decode 128 16x64 | tma 16 | 128x1 | 4 | stream_k | last_cta"},
      {{.heads = 16, .kv_heads = 1}, "decode 128 16x64 | tma 16 | 128x1 | 1 | stream_k | last_cta"},
      {{.queries = 4}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.queries = 5}, "plain 128/128 late 128x128 | tma 16 | 128x1 | 8 | stream_k | kernel"},
      {{.heads = 17, .kv_heads = 1},
       "plain 128/128 late 128x128 | tma 16 | 128x1 | 1 | stream_k | kernel"},
  });
}

TEST(AttentionChoice, ManyShortSequencesArePacked) {
  const auto is_packed = [](int batch, int queries, int keys, int dim, int margin = 0) {
    return summary({.batch = batch,
                    .queries = queries,
                    .max_keys = keys,
                    .heads = 12,
                    .kv_heads = 12,
                    .dim = dim,
                    .page_size = kDense,
                    .packed_keys = true,
                    .sm_margin = margin}) == "short";
  };
  EXPECT_TRUE(is_packed(4096, 16, 16, 64));
  EXPECT_TRUE(is_packed(256, 197, 197, 64));
  EXPECT_TRUE(is_packed(2, 4096, 77, 128)) << "cross-attention";
  EXPECT_FALSE(is_packed(256, 512, 512, 64));
  EXPECT_FALSE(is_packed(256, 197, 197, 128));
  EXPECT_FALSE(is_packed(4096, 16, 16, 192));
  EXPECT_FALSE(is_packed(4096, 1, 100, 64)) << "decoding";
  EXPECT_FALSE(is_packed(4, 16, 16, 64));
  EXPECT_FALSE(is_packed(4096, 16, 16, 64, /*margin=*/1));
}

TEST(AttentionChoice, PackedTilesGoThroughEachHeadOnce) {
  for (int n = 0; n < 2000; ++n) {
    const int tiles = 1 + n % 97;
    const int heads = 1 + n % 23;
    const short_seq::HeadParts grid(tiles, heads, /*resident_ctas=*/1 + n % 31);
    int next = 0;
    for (int cta = 0; cta < grid.ctas(); ++cta) {
      const Range own = grid.heads_of(cta);
      ASSERT_FALSE(own.empty()) << n;
      ASSERT_EQ(grid.tile_of(cta) * heads + own.begin, next) << n;
      next += own.size();
    }
    ASSERT_EQ(next, tiles * heads) << n;
  }
}

TEST(AttentionChoice, OneDecodingSequenceNeedsNoPlan) {
  expect_choices({
      {{.batch = 1}, "single"},
      {{.batch = 1, .queries = 4, .dim = 64, .page_size = 1}, "single"},
      {{.batch = 2}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.batch = 1, .fp8 = true},
       "decode fp8 128 16x128 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.batch = 1, .batch_invariant = true},
       "plain 128/128 late 128x128 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
  });
}

TEST(AttentionChoice, TheCachesLayoutDecidesTheLoadPathAndTheHeadGroup) {
  expect_choices({
      {{.page_size = 1}, "decode 128 16x64 | gather | 128x1 | 8 | stream_k | last_cta"},
      {{.page_size = 12}, "decode 128 16x64 | gather | 128x1 | 8 | stream_k | last_cta"},
      {{.page_size = 24}, "decode 128 16x64 | tma 8 | 128x1 | 8 | stream_k | last_cta"},
      {{.page_size = 256}, "decode 128 16x64 | tma 64 | 128x1 | 8 | stream_k | last_cta"},
      {{.heads_first = true}, "decode 128 16x64 | tma 16 | 128x1 | 1 | stream_k | last_cta"},
      {{.left_pad = true}, "decode 128 16x64 | gather | 128x1 | 8 | stream_k | last_cta"},
      {{.page_size = kDense, .left_pad = true},
       "decode 128 16x64 | tma 64 | 128x1 | 8 | stream_k | last_cta"},
  });
}

TEST(AttentionChoice, NarrowWindowsAndOddChunksShrinkTheBox) {
  expect_choices({
      {{.window = 14}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.window = 13}, "decode 128 16x64 | tma 8 | 128x1 | 8 | stream_k | last_cta"},
      {{.window = 5}, "decode 128 16x64 | gather | 128x1 | 8 | stream_k | last_cta"},
      {{.chunk = 8192}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.chunk = 100}, "decode 128 16x64 | gather | 128x1 | 8 | stream_k | last_cta"},
  });
}

TEST(AttentionChoice, LongPromptsRunInClustersThatShareTheirLoads) {
  expect_choices({
      {{.queries = 4096}, "plain 128/128 192x64 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.queries = 4096, .page_size = 256},
       "plain 128/128 192x64 | tma 64 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.queries = 4096, .page_size = 1},
       "plain 128/128 192x64 | cluster_gather | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.batch = 1, .queries = 2048},
       "plain 128/128 128x128 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.batch = 1, .queries = 2048, .page_size = 1},
       "plain 128/128 late 128x128 | cluster_gather | 66x2 | 1 | tile_queue 132 | kernel"},
      // A pair of tall tiles would walk too many keys that one of them cannot see.
      {{.queries = 4096, .window = 1024},
       "plain 128/128 192x64 | tma 16 | 132x1 | 8 | tile_queue 264 | kernel"},
      {{.queries = 8192, .kv_heads = 32},
       "plain 128/128 192x64 | tma 16 | 132x1 | 8 | tile_queue 264 | kernel"},
      {{.queries = 4096, .dim = 64},
       "plain 64/64 192x128 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.queries = 4096, .dim = 192, .value_dim = 128},
       "plain 192/128 128x128 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.queries = 4096, .dim = 256},
       "plain 256/256 128x80 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.queries = 4096, .fp8 = true},
       "fp8 128/128 128x128 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      // These have too few stages to pass a gather on.
      {{.queries = 4096, .dim = 256, .page_size = 1},
       "plain 256/256 128x80 | gather | 132x1 | 8 | tile_queue 264 | kernel"},
      {{.queries = 4096, .page_size = 1, .fp8 = true},
       "fp8 128/128 128x128 | gather | 132x1 | 8 | tile_queue 264 | kernel"},
  });
}

TEST(AttentionChoice, ShortPromptsFormClustersOnlyIfTheirTilesPairUp) {
  expect_choices({
      {{.queries = 96},
       "plain 128/128 late 128x128 | tma 16 | 132x1 | 8 | tile_queue 264 | kernel"},
      {{.queries = 128}, "plain 128/128 128x128 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      // Without GQA, a causal mask moves by two blocks over a pair of tiles.
      {{.queries = 256, .kv_heads = 32},
       "plain 128/128 late 128x128 | tma 16 | 132x1 | 8 | tile_queue 264 | kernel"},
      {{.queries = 256, .kv_heads = 32, .causal = false},
       "plain 128/128 128x128 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
  });
}

TEST(AttentionChoice, TallTilesNeedSeveralRoundsAndLittlePadding) {
  const auto is_tall = [](const Step& step) {
    return summary(step).find("192x64") != std::string::npos;
  };
  EXPECT_TRUE(is_tall({.batch = 16, .queries = 1024}));
  EXPECT_TRUE(is_tall({.batch = 2, .prompt = 8192}));
  EXPECT_TRUE(is_tall({.batch = 32, .queries = 33})) << "one tile in place of two";
  EXPECT_FALSE(is_tall({.batch = 8, .queries = 33}));
  EXPECT_TRUE(is_tall({.batch = 1, .queries = 4096, .max_keys = 4096}));
  EXPECT_FALSE(is_tall({.batch = 1, .queries = 4096, .max_keys = 16384}));
  EXPECT_FALSE(is_tall({.batch = 256, .queries = 32}));
  EXPECT_FALSE(is_tall({.batch = 256, .queries = 64}));
  EXPECT_FALSE(is_tall({.batch = 16, .queries = 1024, .kv_heads = 32}));
  EXPECT_FALSE(is_tall({.batch = 1, .queries = 2048}));
  EXPECT_FALSE(is_tall({.batch = 16, .queries = 1024, .batch_invariant = true}));
}

TEST(AttentionChoice, AMixedBatchOpensBothRoutes) {
  expect_choices({
      {{.prompt = 2048}, "plain 128/128 128x128 | tma 16 | 132x1 | 8 | both 264 | kernel"},
      {{.batch = 2, .prompt = 8192},
       "plain 128/128 192x64 | tma 16 | 66x2 | 1 | both 132 | kernel"},
  });
}

TEST(AttentionChoice, OnlyALargeMlaBatchMayKeepItsSequencesWhole) {
  const auto saturating = [](const Step& step) {
    return choose(problem_of(step), kH100, step.sm_margin, step.submission)
        .schedule.tiling.saturating_clusters;
  };
  EXPECT_EQ(saturating({.batch = 38, .kv_heads = 1, .dim = kMlaDim}), 75);
  EXPECT_EQ(saturating({.batch = 37, .kv_heads = 1, .dim = kMlaDim}), 0);
  EXPECT_EQ(saturating({.batch = 4, .kv_heads = 1, .dim = kMlaDim, .sm_margin = 124}), 8);
  EXPECT_EQ(saturating({.batch = 64, .kv_heads = 1, .dim = kMlaDim, .batch_invariant = true}), 0);
  EXPECT_EQ(saturating({.batch = 64}), 0);
}

TEST(AttentionChoice, MlaFormsClustersFromTwoTilesOn) {
  expect_choices({
      {{.heads = 64, .kv_heads = 1, .dim = kMlaDim, .page_size = 64},
       "mla 64/512 64x64 | tma 64 | 128x1 | 1 | stream_k | kernel"},
      {{.heads = 128, .kv_heads = 1, .dim = kMlaDim, .page_size = 64},
       "mla 64/512 64x64 | tma 64 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.heads = 128, .kv_heads = 1, .dim = kMlaDim, .page_size = 1},
       "mla 64/512 64x64 | gather | 132x1 | 1 | tile_queue 264 | kernel"},
  });
}

TEST(AttentionChoice, ASharedPrefixIsAPassOfItsOwn) {
  expect_choices({
      {{.prefix = 4096},
       "plain 128/128 late 128x128 | tma 16 | 128x1 | 8 | stream_k | kernel, then "
       "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.batch = 512, .prefix = 127},
       "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
  });
}

TEST(AttentionChoice, APrefixThatSavesUnder128MiBIsIgnored) {
  for (Step step :
       {Step{.batch = 33, .prefix = 1024}, Step{.batch = 2, .max_keys = 1 << 16, .prefix = 1 << 15},
        Step{.batch = 33, .fp8 = true, .prefix = 2048},
        Step{.batch = 33, .heads = 16, .kv_heads = 1, .dim = kMlaDim, .prefix = 3641}}) {
    EXPECT_NE(summary(step).find(", then "), std::string::npos) << step.prefix;
    --step.prefix;
    const std::string ignoring = summary(step);
    step.prefix = 0;
    EXPECT_EQ(ignoring, summary(step));
  }
}

TEST(AttentionChoice, BatchInvarianceKeepsToTheGeneralKernelAndWholeQueueTiles) {
  expect_choices({
      {{.batch_invariant = true},
       "plain 128/128 late 128x128 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.queries = 4096, .batch_invariant = true},
       "plain 128/128 128x128 | tma 16 | 66x2 | 1 | both | kernel"},
  });
}

TEST(AttentionChoice, OnlyACapturedCallOfManySplitsPaysForTheMergeKernel) {
  constexpr Submission kCaptured = Submission::captured;
  expect_choices({
      {{.batch = 1, .dim = 512}, "wide 512/512 64x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.batch = 1, .dim = 512, .submission = kCaptured},
       "wide 512/512 64x64 | tma 16 | 128x1 | 8 | stream_k | kernel"},
      {{.batch = 2, .dim = 512, .submission = kCaptured},
       "wide 512/512 64x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.batch = 1, .max_keys = 512, .dim = 512, .submission = kCaptured},
       "wide 512/512 64x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.batch = 1, .dim = 256, .submission = kCaptured},
       "decode 256 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
  });
}

TEST(AttentionChoice, AMarginShrinksTheGridAndThenTheHeadGroupAndTheCluster) {
  expect_choices({
      {{.sm_margin = 4}, "decode 128 16x64 | tma 16 | 128x1 | 8 | stream_k | last_cta"},
      {{.sm_margin = 8}, "decode 128 16x64 | tma 16 | 124x1 | 8 | stream_k | last_cta"},
      {{.sm_margin = 120}, "decode 128 16x64 | tma 16 | 12x1 | 4 | stream_k | last_cta"},
      {{.queries = 4096, .sm_margin = 1},
       "plain 128/128 192x64 | tma 16 | 65x2 | 1 | tile_queue 130 | kernel"},
      {{.queries = 4096, .sm_margin = 131},
       "plain 128/128 192x64 | tma 16 | 1x1 | 1 | tile_queue 2 | kernel"},
  });
}

TEST(AttentionChoice, TheQueueNeedsNoMergesWhereNoTileCanBeSplit) {
  expect_choices({
      {{.batch = 1, .queries = 2048, .max_keys = 2048},
       "plain 128/128 128x128 | tma 16 | 66x2 | 1 | tile_queue | kernel"},
      // Tall tiles reach the limit with as many keys as the others.
      {{.queries = 1024, .max_keys = 1024},
       "plain 128/128 192x64 | tma 16 | 132x1 | 8 | tile_queue | kernel"},
      {{.queries = 2048, .max_keys = 2048},
       "plain 128/128 192x64 | tma 16 | 132x1 | 8 | tile_queue | kernel"},
      {{.queries = 2048, .max_keys = 3072},
       "plain 128/128 192x64 | tma 16 | 66x2 | 1 | tile_queue 132 | kernel"},
      {{.queries = 4096, .page_size = kDense},
       "plain 128/128 192x64 | tma 64 | 66x2 | 1 | tile_queue | kernel"},
  });
}

TEST(AttentionChoice, AFewTilesOverALongContextAreSplitToFillTheGpu) {
  constexpr int kKeys = 128 * 1024;
  for (const auto [queries, expected] : {std::array{64, 8}, {128, 4}, {256, 4}, {512, 1}}) {
    const Problem problem = problem_of({.batch = 1, .queries = queries, .max_keys = kKeys});
    const Schedule schedule = choose(problem, kH100, 0, Submission::eager).schedule;
    Sequence sequence{};
    sequence.queries = {.offset = 0, .length = queries, .reserved = queries};
    sequence.keys = kKeys;
    const QueueLoad load = QueueLoad::of(problem, schedule, sequence);
    EXPECT_EQ(split_count(schedule, 0, load, load.cost()), expected) << queries << " queries";
  }
}

/// Keeps the model of `step`, and changes the batch, the storage and the launch.
Step with_random_batch(Step step, Random& random) {
  step.batch = random.pick({1, 2, random.between(1, 300)});
  step.queries = random.pick({1, 1, random.between(1, 8), random.between(1, 2000)});
  step.prompt = random.pick({0, 0, random.between(1, 9000)});
  step.max_keys = random.pick({300, 8192, 1 << 20});
  step.page_size = random.pick({kDense, 1, 16, 256, random.between(1, 600)});
  step.heads_first = random.one_in(4);
  step.left_pad = random.one_in(8);
  step.prefix = step.page_size != kDense && random.one_in(4) ? random.between(1, step.max_keys) : 0;
  step.sm_margin = random.pick({0, 0, kH100.sms - 1, random.between(0, kH100.sms - 1)});
  step.submission = random.pick({Submission::eager, Submission::captured});
  return step;
}

Step random_step(Random& random) {
  Step step{.kv_heads = random.pick({1, 2, 3, 8, 12}),
            .causal = !random.one_in(4),
            .window = random.pick({-1, -1, random.between(0, 200)}),
            .chunk = random.pick({0, 0, 0, 4 * random.between(1, 100)}),
            .fp8 = random.one_in(4),
            .batch_invariant = random.one_in(4)};
  step.heads = step.kv_heads * random.pick({1, 4, 7, 16, 128});
  const int widest = step.fp8 || random.one_in(2) ? kMaxFp8HeadDim : kMaxHeadDim;
  step.dim = 16 * random.between(1, widest / 16);
  step.value_dim = random.pick({step.dim, 16 * random.between(1, widest / 16)});
  if (!step.fp8 && random.one_in(8)) step.dim = kMlaDim;
  return with_random_batch(step, random);
}

/// What the kernels take on trust.
void expect_launchable(const Problem& pass, const Choice& choice) {
  const Schedule& schedule = choice.schedule;
  const Tiling& tiling = schedule.tiling;
  EXPECT_LE(schedule.clusters * tiling.cluster_size, choice.sms);
  EXPECT_GE(schedule.clusters, tiling.head_group);
  EXPECT_LE(schedule.merges(), 3 * choice.sms);
  EXPECT_EQ(pass.k.heads % tiling.head_group, 0);
  EXPECT_EQ(pass.prefix.keys % tiling.keys, 0);
  EXPECT_EQ(choice.path == LoadPath::cluster_gather,
            tiling.cluster_size == 2 && choice.box_rows == 0);
  if (choice.merger == Merger::last_cta) {
    EXPECT_EQ(schedule.route, Route::stream_k);
    EXPECT_EQ(tiling.cluster_size, 1);
  }
  if (choice.kernel == Kernel::single) {
    EXPECT_TRUE(single::serves(pass));
  } else if (choice.kernel == Kernel::decode) {
    EXPECT_TRUE(decode::kShapes.at(choice.shape).serves(pass));
    EXPECT_EQ(choice.merger, Merger::last_cta);
  } else {
    const general::Shape& shape = general::kShapes.at(choice.shape);
    EXPECT_TRUE(shape.serves(pass));
    EXPECT_TRUE(choice.path != LoadPath::cluster_gather || shape.can_share_gathers());
  }
}

/// The conditions of `encode_paged_tensor_map` and `PagedTmaLoader`.
void expect_legal_box(const Step& step, const Choice& choice) {
  const int rows = choice.box_rows;
  ASSERT_EQ(choice.path == LoadPath::tma, rows > 0);
  if (rows == 0) return;
  EXPECT_EQ(choice.schedule.tiling.keys % rows, 0);
  EXPECT_LE(choice.schedule.tiling.keys / rows, 32);
  EXPECT_EQ(step.page_size % rows, 0);
  EXPECT_EQ(step.chunk % rows, 0);
  EXPECT_TRUE(step.page_size == kDense || !step.left_pad);
  EXPECT_TRUE(step.window < 0 || rows <= step.window + 2);
}

constexpr int kSeeds = 20'000;

TEST(AttentionChoice, EveryChoiceCanBeLaunched) {
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Step step = random_step(random);
    for_each_choice(step, [&](const Problem& pass, const Choice& choice) {
      EXPECT_EQ(choice.sms, kH100.sms - step.sm_margin);
      expect_launchable(pass, choice);
      expect_legal_box(step, choice);
    });
  }
}

/// The workspace is sized with no hint, no margin and no GPU in view.
TEST(AttentionChoice, EveryChoiceFitsTheWorkspace) {
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    Random random(seed);
    const Step step = random_step(random);
    const size_t room = most_state_bytes(problem_of(step));
    for_each_choice(step, [&](const Problem& /*pass*/, const Choice& choice) {
      EXPECT_LE(choice.schedule.state_bytes(), room) << "seed " << seed;
    });
  }
}

TEST(AttentionChoice, UnderBatchInvarianceTheModelAloneDecidesWhatChangesBits) {
  const auto rounding_of = [](const Step& step) {
    const Choice choice = choose(problem_of(step), kH100, step.sm_margin, step.submission);
    const Schedule& schedule = choice.schedule;
    const general::Shape& shape = general::kShapes.at(choice.shape);
    return std::tuple(choice.kernel, shape.form, shape.head_dim, shape.value_dim,
                      schedule.tiling.rows, schedule.tiling.keys, schedule.segments.first_block(1),
                      schedule.segments.first_block(1000), schedule.queue_splits);
  };
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    Step step = random_step(random);
    step.batch_invariant = true;
    ASSERT_EQ(rounding_of(step), rounding_of(with_random_batch(step, random))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace pagewarp::gpu::fwd
