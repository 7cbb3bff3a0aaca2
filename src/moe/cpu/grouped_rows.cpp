#include "moe/cpu/grouped_rows.hpp"

#include "runtime/cpu/crew.hpp"

namespace pagewarp::cpu {

void multiply_groups(const experts::Problem& problem, MoeProduct product,
                     std::span<const Group> groups, InstructionSet set) {
  const auto& weights = product == MoeProduct::gate_up ? problem.gate_up : problem.down;
  const int strips = weights.half_rows / kStripFeatures;
  Crew<StripStorage> crew(std::ssize(groups) * strips);

#pragma omp parallel num_threads(crew.threads())
  run_with(set, [&]<class Machine>(Machine) {
    Strip<Machine> strip(problem, product, crew.storage());
    crew.take_jobs([&](int64_t job) {
      const Group& group = groups[job / strips];
      strip.run(group.expert, static_cast<int>(job % strips) * kStripFeatures, group.routes);
    });
  });
}

}  // namespace pagewarp::cpu
