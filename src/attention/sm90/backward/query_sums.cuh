// The way of a step's part of the queries' gradient: from the consumers' registers to shared
// memory, and from there, by an adder warp, into the float32 sums in the workspace.
//
// The first block to reach a tile stores its part, so the sums need no zeroing, and the others wait
// for that. In a deterministic call each waits for all the blocks before it. That round trip is
// longer than a step, so two adders take the steps in turn.
//
// Under a custom mask the blocks start at different tiles, and the first in order may come long
// after the others. So unless the call is deterministic, whichever comes first stores.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "attention/sm90/backward/params.cuh"
#include "attention/sm90/backward/progress.cuh"
#include "attention/sm90/backward/steps.cuh"

namespace pagewarp::gpu::bwd {

/// A consumer's end.
template <class Config>
class QuerySumWriter {
  static constexpr Shape kShape = Config::kShape;

 public:
  PAGEWARP_DEVICE explicit QuerySumWriter(SharedMemory<Config>& shared) : shared_(shared) {}

  /// `part` is transposed: its rows are the columns of one of the CTA's slabs.
  template <int kQueries>
  PAGEWARP_DEVICE void write(const Accumulator<kQueries>& part, int slab, int first_query) {
    // A step before the first has the parity that a new barrier passes.
    const unsigned last_user = step_ - kShape.sum_stages;
    shared_.sum_pipeline.empty[last_user % kAdders].wait(last_user / kAdders % 2);

    auto* rows =
        shared_.query_sums[step_ % kShape.sum_stages][slab] + first_query + fragment_column(0);
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      // All of a thread's queries have the same permutation.
      const int column = Scratch::sum_column(fragment_column(0), fragment_row(r));
      PAGEWARP_UNROLL
      for (int c = 0; c < part.kColumnsPerThread; ++c) rows[c / 2 * 8 + c % 2][column] = part(r, c);
    }
    fence_tile_writes();
    shared_.sum_pipeline.full[step_++ % kAdders].arrive_as_warp();
  }

 private:
  SharedMemory<Config>& shared_;
  unsigned step_ = 0;
};

template <class Config>
class Adder {
  static constexpr Shape kShape = Config::kShape;

 public:
  PAGEWARP_DEVICE Adder(const Params& params, SharedMemory<Config>& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  PAGEWARP_DEVICE void run() {
    unsigned step = 0;
    shared_.queue.for_each([&](const BackwardItem& item) {
      for_each_step<Config, Bounds::read_again>(params_, item, [&](const StepPlace& place) {
        if (step % kAdders == index_ && ptx::elect_one()) add(item, place, step);
        __syncwarp();
        ++step;
      });
    });
  }

 private:
  /// Only the sequence's own rows are copied, so the sums need no padding between sequences.
  PAGEWARP_DEVICE void add(const BackwardItem& item, const StepPlace& place, unsigned step) const {
    using namespace cuda::ptx;
    const int query = place.tile * Config::kQueries;
    const BackwardProblem& problem = params_.problem;
    const Extent& queries = item.sequence.queries;
    // Worked out at each use, since an adder may have only 24 registers.
    const auto row = [&] {
      return Scratch::row(problem.q, {item.sequence.q_page(problem), queries.offset + query},
                          place.head);
    };
    const auto progress = [&] { return Progress(params_.scratch.tile_adds + row()); };

    const bool races = Config::kFlex && problem.custom && !problem.deterministic;
    bool stores;
    if (races) {
      const bool may_be_first = place.visit.happens() && !progress().is_published(cluster_rank());
      shared_.sum_pipeline.full[index_].wait(step / kAdders % 2);
      stores = may_be_first && progress().claim(cluster_rank());
      if (!stores) fence_proxy_async(space_global);
    } else {
      const int rank = Config::kFlex && problem.custom ? place.visit.rank()
                                                       : item.rank_at(problem, kBlockKeys, query);
      if (rank > 0) {
        progress().wait_for((problem.deterministic ? rank : 1) * Config::kClusterSize);
        fence_proxy_async(space_global);
      }
      shared_.sum_pipeline.full[index_].wait(step / kAdders % 2);
      stores = rank == 0;
    }

    const uint32_t bytes = lesser(queries.length - query, Config::kQueries) * kSlab * sizeof(float);
    PAGEWARP_UNROLL
    for (int own = 0; own < Config::kCtaSlabs; ++own) {
      const int slab =
          first_column<Config>(params_) / kSlab + cluster_rank() * Config::kCtaSlabs + own;
      if (slab * kSlab >= problem.q.width || !place.visit.happens()) break;
      float* sums = params_.scratch.slab_sums(problem, slab, row());
      const float* part = shared_.query_sums[step % kShape.sum_stages][own][0];
      if (stores) {
        cp_async_bulk(space_global, space_shared, sums, part, bytes);
      } else {
        ptx::bulk_add(sums, ptx::shared_address(part), bytes);
      }
    }
    cp_async_bulk_commit_group();
    cp_async_bulk_wait_group_read(n32_t<0>{});
    ptx::mbarrier_arrive_if(true, ptx::shared_address(&shared_.sum_pipeline.empty[index_]));

    if (place.visit.happens() && (stores || problem.deterministic)) {
      cp_async_bulk_wait_group(n32_t<0>{});
      fence_proxy_async(space_global);
      races ? progress().publish(cluster_rank()) : progress().advance();
    }
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;
};

}  // namespace pagewarp::gpu::bwd
