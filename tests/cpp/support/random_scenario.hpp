// Seeded combinations of everything that a call can vary.
#pragma once

#include "random.hpp"
#include "scenario.hpp"

namespace pagewarp::test {

inline Scenario random_scenario(Random& random) {
  Scenario scenario{.requests = std::vector<Request>(random.between(1, 3))};
  for (Request& request : scenario.requests) {
    request = {.queries = random.between(0, random.pick({2, 20, 110})),
               .keys = random.between(0, random.pick({3, 100, 300}))};
  }
  scenario.dtype = random.pick({DType::float32, DType::float16, DType::bfloat16});
  scenario.kv_heads = random.between(1, 2);
  scenario.group = random.pick({1, 1, 2, 5});
  scenario.dim = random.pick({8, 16, 24, 72});
  scenario.value_dim = random.pick({8, 16, 40, 88});
  scenario.mask = {.left = random.pick({-1, -1, 0, 17, 130}),
                   .right = random.pick({-1, 0, 0, 9, 120}),
                   .chunk = random.pick({0, 0, 0, 1, 50, 192})};
  if (random.one_in(2)) scenario.scale = random.pick({0.F, -0.2F, 0.05F, 0.25F});
  if (random.one_in(3)) scenario.softcap = random.pick({0.5F, 5.F, 50.F});
  if (random.one_in(3)) scenario.sinks = random.pick({DType::float32, scenario.dtype});
  return scenario;
}

inline Arrangement random_arrangement(Random& random) {
  return {.queries = random.pick({Storage::dense, Storage::packed}),
          .keys = random.pick({Storage::dense, Storage::packed, Storage::paged, Storage::paged}),
          .page_size = random.pick({1, 3, 16, 100, 256}),
          .spare_tokens = random.pick({0, 0, 1, 100}),
          .left_pad = random.pick({0, 0, 40}),
          .shuffled_rows = random.one_in(2),
          .strides = random.pick({Strides::contiguous, Strides::scattered})};
}

}  // namespace pagewarp::test
