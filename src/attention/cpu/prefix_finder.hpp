// The shared prefix finder, run on the host.
#pragma once

#include <algorithm>
#include <memory>

#include "attention/schedule/prefix_finder.hpp"

namespace pagewarp::cpu {

struct OneThread {
  template <class Step>
  static void for_each(int count, Step step) {
    for (int i = 0; i < count; ++i) step(i);
  }

  static void add(int& place, int value) { place += value; }
  static void lower(int& place, int value) { place = std::min(place, value); }
  static void raise(int& place, int value) { place = std::max(place, value); }
};

inline void find_prefixes(const Problem& problem, PrefixTree* tree) {
  const auto search = std::make_unique<PrefixSearch>();
  PrefixFinder<OneThread>(problem, *tree, *search).run();
}

}  // namespace pagewarp::cpu
