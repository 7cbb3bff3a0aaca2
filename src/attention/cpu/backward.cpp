// Threads take blocks of keys from one counter. A block owns its grad_k and grad_v, and adds to a
// row's grad_q only after the block before it has, so the order of every sum is fixed. That block
// was taken earlier, so some thread is running it and a wait always ends.
#include "attention/cpu/backward.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "attention/cpu/backward_block.hpp"
#include "attention/cpu/backward_rows.hpp"
#include "runtime/cpu/crew.hpp"
#include "runtime/query_token.hpp"

namespace pagewarp::cpu {
namespace {

/// A job is a block of one KV head. The heads vary fastest, since they never wait for each other.
class Jobs {
 public:
  explicit Jobs(const Problem& problem) : problem_(problem), firsts_(problem.batch + 1) {
    for (int entry = 0; entry < problem.batch; ++entry) {
      const int keys = greater(read_sequence(problem, entry).live_keys(problem).size(), 0);
      firsts_[entry + 1] = firsts_[entry] + int64_t{ceil_div(keys, kBackwardKeys)} * heads();
    }
    pending_ = std::vector<std::atomic<int>>(count());
    for (std::atomic<int>& rows : pending_) rows.store(kMaxQueryRows, std::memory_order_relaxed);
  }

  int64_t count() const { return firsts_.back(); }

  /// Adds a block's weights to its rows' totals. No block waits for another here.
  template <class Machine>
  void weigh(BackwardBlock<Machine>& worker, int64_t job) const {
    const KeyBlock block = block_of(job);
    const Range rows = block.rows(problem_);
    worker.start(block);
    for (int begin = rows.begin; begin < rows.end; begin += kBackwardRows) {
      const Range tile{begin, lesser(begin + kBackwardRows, rows.end)};
      if (!block.is_hidden_from(problem_, tile)) worker.weigh(tile);
    }
  }

  /// Rows go from last to first. Under a causal mask all blocks then start together, and under a
  /// window a later block starts on rows that the earlier one never sees.
  template <class Machine>
  void run(BackwardBlock<Machine>& worker, int64_t job) {
    const KeyBlock block = block_of(job);
    const bool is_first = block.keys.begin == block.sequence.live_keys(problem_).begin;
    const Range rows = block.rows(problem_);

    worker.start(block);
    for (int end = rows.end; end > rows.begin; end -= kBackwardRows) {
      const int begin = greater(end - kBackwardRows, rows.begin);
      const bool is_seen = !block.is_hidden_from(problem_, {begin, end});
      if (is_seen) worker.visit({begin, end});
      // Also for a hidden tile: the next block takes this one's progress for all earlier ones'.
      if (!is_first) await(job - heads(), begin);
      if (is_seen) worker.add_to_grad_q();
      pending_[job] = begin;
      pending_[job].notify_all();
    }
    worker.finish();
  }

 private:
  int heads() const { return problem_.k.heads; }

  KeyBlock block_of(int64_t job) const {
    const auto entry =
        static_cast<int>(std::ranges::upper_bound(firsts_, job) - firsts_.begin()) - 1;
    const Sequence sequence = read_sequence(problem_, entry);
    const Range live = sequence.live_keys(problem_);
    const int64_t number = job - firsts_[entry];
    const int first_key = live.begin + static_cast<int>(number / heads()) * kBackwardKeys;
    return {.sequence = sequence,
            .kv_head = static_cast<int>(number % heads()),
            .keys = {first_key, lesser(first_key + kBackwardKeys, live.end)}};
  }

  /// Ends because an earlier block's rows never begin after a later one's.
  void await(int64_t job, int row) const {
    for (int rows = pending_[job]; rows > row; rows = pending_[job]) pending_[job].wait(rows);
  }

  const Problem& problem_;
  std::vector<int64_t> firsts_;  ///< Each sequence's first job, and then the number of jobs.
  /// For each job: neither it nor an earlier block will add to this row or any later one again.
  std::vector<std::atomic<int>> pending_;
};

/// Calls `visit(slot, head)` for this thread's share of a tensor's rows.
template <class Visit>
void share_rows(const PagedTensor& tensor, const Visit& visit) {
  const int64_t slots = tensor.tokens();
  const int64_t share = (slots + omp_get_num_threads() - 1) / omp_get_num_threads();
  const int64_t first = share * omp_get_thread_num();
  for (int64_t index = first; index < std::min(first + share, slots); ++index) {
    const Slot slot{static_cast<int>(index / tensor.page_size),
                    static_cast<int>(index % tensor.page_size)};
    for (int head = 0; head < tensor.heads; ++head) visit(slot, head);
  }
}

template <class Machine>
void prepare(const BackwardProblem& problem, BackwardRows& rows) {
  for (const PagedTensor& gradient : {problem.grad_k, problem.grad_v}) {
    const int bytes = gradient.width * element_bytes(problem.dtype);
    share_rows(gradient,
               [&](Slot slot, int head) { std::memset(gradient.row(slot, head), 0, bytes); });
  }
  share_rows(problem.q, [&](Slot slot, int head) {
    rows.clear({slot, head});
    const auto query = QueryToken::at(problem.queries, problem.batch, slot);
    if (!query.is_used()) return;
    const Sequence sequence = read_sequence(problem, query.entry);
    rows.find_statistics<Machine>({slot, head}, sequence, query.index);
  });
}

}  // namespace

void backward(const BackwardProblem& problem, InstructionSet set) {
  // All that can throw comes before the parallel region, which no exception may leave.
  Jobs jobs(problem);
  BackwardRows rows(problem);
  Crew<BackwardStorage> crew(jobs.count());
  const int sinks = problem.grad_sinks != nullptr ? problem.q.heads : 0;

#pragma omp parallel num_threads(crew.threads())
  {
    run_with(set, [&]<class Machine>(Machine) { prepare<Machine>(problem, rows); });
#pragma omp barrier
    run_with(set, [&]<class Machine>(Machine) {
      BackwardBlock<Machine> worker(problem, rows, crew.storage());
      if (problem.dtype == DType::float32) {
#pragma omp for schedule(dynamic)
        for (int64_t job = 0; job < jobs.count(); ++job) jobs.weigh(worker, job);
      }
      crew.take_jobs([&](int64_t job) { jobs.run(worker, job); });
    });
#pragma omp barrier
    run_with(set, [&](auto /*machine*/) {
      share_rows(problem.q, [&](Slot slot, int head) { rows.write_grad_q({slot, head}); });
    });
#pragma omp for nowait
    for (int head = 0; head < sinks; ++head) rows.write_grad_sink(head);
  }
}

}  // namespace pagewarp::cpu
