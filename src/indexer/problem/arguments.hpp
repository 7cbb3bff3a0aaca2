// From the caller's arguments to a Problem, through every check that needs no tensor's contents.
#pragma once

#include "indexer/problem/problem.hpp"
#include "pagewarp/select_keys.hpp"
#include "runtime/argument.hpp"

namespace pagewarp::indexer {

Problem make_problem(const SelectKeysArgs& args, Output output);

}  // namespace pagewarp::indexer
