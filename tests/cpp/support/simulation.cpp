#include "simulation.hpp"

#include <algorithm>
#include <stdexcept>
#include <tuple>

namespace pagewarp::test {
namespace {

void require(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(fault);
}

/// Neither commutative nor associative.
uint64_t mix(uint64_t first, uint64_t second) {
  const uint64_t product = (first + 1) * 0x9e3779b97f4a7c15;
  return (product ^ product >> 29) + second;
}

Trace fold(const Trace& earlier, const Trace& later) {
  require(earlier.row == later.row, "the states of two rows are folded");
  if (earlier.keys.empty() || later.keys.empty()) return earlier.keys.empty() ? later : earlier;
  require(earlier.keys.end == later.keys.begin, "a fold skips, repeats or reorders keys");
  return {earlier.row, {earlier.keys.begin, later.keys.end}, mix(earlier.tree, later.tree)};
}

bool walk_together(const WorkItem& a, const WorkItem& b) {
  return a.kv_head == b.kv_head && a.sequence.cache_row == b.sequence.cache_row &&
         a.blocks.begin == b.blocks.begin && a.blocks.end == b.blocks.end;
}

}  // namespace

std::vector<std::vector<WorkItem>> jobs_of(cpu::Plan& plan, int rank) {
  std::vector<std::vector<WorkItem>> jobs(plan.stream_k_clusters());
  for (int cluster = 0; cluster < plan.stream_k_clusters(); ++cluster) {
    plan.walk_range(cluster, rank, [&](const WorkItem& item) { jobs[cluster].push_back(item); });
  }
  for (int64_t work_id = 0; work_id < plan.work_ids(); ++work_id) {
    jobs.push_back({plan.item_at(work_id, rank)});
  }
  return jobs;
}

Simulation::Simulation(const Batch& batch, const Workers& workers) : outcomes_(batch.rows()) {
  try {
    for_each_pass(batch.problem, workers.tiling.keys,
                  [&](const Problem& pass) { run_pass(pass, workers); });
  } catch (const std::logic_error& error) {
    fault_ = error.what();
  }
}

void Simulation::run_pass(const Problem& pass, const Workers& workers) {
  const Schedule schedule = make_schedule(pass, workers.tiling, workers.clusters);
  cpu::Plan plan(pass, schedule);
  plan_ = &plan;
  require(schedule.merges() <= Schedule::kMaxMerges, "the workspace has too few merges");
  require(plan.stream_k_clusters() <= schedule.clusters,
          "more clusters run stream-K than there are");
  require(plan.states() <= schedule.states, "the plan has more states than the schedule");
  require(plan.states() <=
              schedule.queue_states + schedule.queue_splits * schedule.tiling.cluster_rows(),
          "more work ids are splits than the schedule has merges for");
  if (plan.stream_k_clusters() > 0 && plan.work_ids() > 0) features_.insert("both routes");

  ++worker_.stage;
  run_items(plan);
  check_crossings();
  ++worker_.stage;
  for (const Merge& merge : plan.merges()) {
    if (merge.splits == 0) continue;
    require(schedule.may_split(), "a merge is due that the host would not launch");
    const bool of_queue = &merge - plan.merges().data() >= schedule.clusters;
    const char* of_stream_k = pass.batch_invariant ? "segments" : "stream-K splits";
    std::string feature = of_queue ? "queue splits" : of_stream_k;
    if (pass.prefix.keys > 0)
      feature += pass.prefix.is_this_pass ? " of a prefix" : " after a prefix";
    features_.insert(feature);
    ++worker_.id;
    run_merge(merge);
  }
}

void Simulation::run_items(cpu::Plan& plan) {
  const auto leaders = jobs_of(plan, 0);
  for (int rank = 0; rank < plan.schedule().tiling.cluster_size; ++rank) {
    const auto jobs = rank == 0 ? leaders : jobs_of(plan, rank);
    for (size_t job = 0; job < jobs.size(); ++job) {
      require(std::ranges::equal(jobs[job], leaders[job], walk_together), "a cluster falls apart");
      ++worker_.id;
      for (const WorkItem& item : jobs[job]) run_item(item);
    }
  }
}

void Simulation::check_crossings() const {
  const auto edges = plan_->edges();
  const auto outline = [](const Crossing& crossing) {
    const auto& [splits, first_state, stride, rows, item] = crossing.merge;
    return std::tuple(crossing.ranges, splits, first_state, stride, rows.begin, rows.end,
                      item.sequence, item.kv_head, item.first_row, item.result_state);
  };
  std::vector<int> arrivals(edges.size());
  for (const RangeEdges& range : edges) {
    for (const Crossing& crossing : {range.entering, range.leaving}) {
      if (crossing.ranges == 0) continue;
      ++arrivals.at(crossing.opener);
      require(outline(crossing) == outline(edges[crossing.opener].leaving),
              "two ranges would merge a tile differently");
    }
  }
  for (size_t cluster = 0; cluster < edges.size(); ++cluster) {
    require(arrivals[cluster] == edges[cluster].leaving.ranges, "a tile counts its ranges wrongly");
  }
}

void Simulation::check_bounds(const WorkItem& item) const {
  const Problem& problem = plan_->problem();
  const Sequence& sequence = item.sequence;
  const Range live = sequence.live_keys(problem);
  require(Range{0, problem.k.heads}.contains(item.kv_head), "no such KV head");
  require(Range{0, problem.cache_rows}.contains(sequence.cache_row), "no such cache row");
  require(live.begin >= 0 && sequence.key_offset >= 0 &&
              sequence.key_offset + live.end <= problem.keys.capacity,
          "keys lie past the capacity");
  // A split with nothing to do takes the block after its tile's last.
  const int blocks = plan_->schedule().blocks_of({0, sequence.keys}).end + 1;
  require(item.blocks.begin >= 0 && !item.blocks.empty() && item.blocks.end <= blocks,
          "blocks are missing or lie past the keys");
}

void Simulation::run_item(const WorkItem& item) {
  check_bounds(item);
  const Problem& problem = plan_->problem();
  const Tiling& tiling = plan_->schedule().tiling;
  const Range live = item.sequence.live_keys(problem);
  for (int row = 0; row < item.reserved_tile(problem, tiling).end; ++row) {
    Trace trace{.row = item.query(problem, row) - problem.q.data};
    if (row < item.used_rows(problem)) {
      if (item.prior_state != kNoState) trace = fold(read(item.prior_state + row), trace);
      const Range seen = item.visible(problem, row);
      for (Range rest = item.blocks; !rest.empty();) {
        const Range blocks = plan_->schedule().segments.front_of(rest);
        rest.begin = blocks.end;
        const Range keys{greater(seen.begin, blocks.begin * tiling.keys),
                         lesser(seen.end, blocks.end * tiling.keys)};
        if (keys.empty()) continue;
        require(live.begin <= keys.begin && keys.end <= live.end, "a key is seen but not loaded");
        trace = fold(trace, {trace.row, keys, mix(keys.begin, keys.end)});
      }
    }
    deliver(item, row, trace);
  }
}

void Simulation::run_merge(const Merge& merge) {
  const Problem& problem = plan_->problem();
  const Range tile = merge.item.reserved_tile(problem, plan_->schedule().tiling);
  require(merge.rows.begin >= 0 && merge.rows.end <= tile.end, "a merge leaves its tile");
  for (int row = merge.rows.begin; row < merge.rows.end; ++row) {
    Trace trace{};
    if (row < merge.item.used_rows(problem)) {
      trace = read(merge.first_state + row);
      for (int split = 1; split < merge.splits; ++split) {
        trace = fold(trace, read(merge.first_state + split * merge.stride + row));
      }
    }
    deliver(merge.item, row, trace);
  }
}

void Simulation::deliver(const WorkItem& item, int row, const Trace& trace) {
  const Problem& problem = plan_->problem();
  const bool used = row < item.used_rows(problem);
  if (item.result_state != kNoState) {
    if (used) write(item.result_state + row, trace);
    return;
  }
  const auto [slot, head] = item.locate(problem, row);
  require(!problem.prefix.is_this_pass, "the prefix's pass finishes a row");
  require(problem.q.holds(slot.page) && Range{0, problem.q.page_size}.contains(slot.token) &&
              problem.group.quotient(head) == item.kv_head,
          "a row lies outside q or its KV head");
  require(!used || trace.row == problem.q.offset(slot, head), "a row gets another's result");
  Outcome& outcome = outcomes_[problem.q.offset(slot, head)];
  outcome = {trace, outcome.writes + 1};
}

Trace Simulation::read(int state) {
  const auto found = states_.find(state);
  require(found != states_.end(), "a state is read before it is written");
  // Nothing may write the prefix's states in the main pass, so any number of workers can read them.
  if (state < plan_->schedule().stream_k_states) {
    require(found->second.last_user.stage < worker_.stage, "a prefix's state is read too early");
    return found->second.trace;
  }
  auto& [trace, last_user, folded] = found->second;
  require(!folded, "a state is folded twice");
  require(last_user == worker_ || last_user.stage < worker_.stage, "a read races with a write");
  last_user = worker_;
  folded = true;
  return trace;
}

void Simulation::write(int state, const Trace& trace) {
  require(Range{0, plan_->states()}.contains(state), "a state lies outside the array");
  if (const auto found = states_.find(state); found != states_.end()) {
    const State& old = found->second;
    require(old.folded, "a state is overwritten before it is folded");
    require(old.last_user == worker_ || old.last_user.stage < worker_.stage, "two workers race");
  }
  states_[state] = {trace, worker_, false};
}

}  // namespace pagewarp::test
