// The one table of forward kernels. Each row is compiled for both element types, and a call runs
// the first row that is wide enough.
#pragma once

#include <array>

namespace pagewarp::gpu::fwd {

/// Where the score product reads its queries. Registers halve its shared-memory traffic, and free
/// the buffer for the next tile's queries at once, but wide heads leave no room for them.
enum class QueryHome { registers, shared };

/// Whether the consumers issue their products in a fixed rotation.
enum class Turns { free, rotating };

struct Shape {
  int head_dim;
  int value_dim;
  int consumers;  ///< Warpgroups, of 64 query rows each.
  int block_keys;
  int key_stages;
  int value_stages;
  QueryHome query_home;
  Turns turns;

  constexpr int tile_rows() const { return 64 * consumers; }
};

// clang-format off
inline constexpr std::array kShapes{
    //    head value consumers keys  stages
    Shape{  64,   64,    3,    128,  4, 4,  QueryHome::shared,    Turns::rotating},
    Shape{  96,   96,    2,    128,  3, 3,  QueryHome::registers, Turns::free},
    Shape{ 128,  128,    2,    128,  3, 3,  QueryHome::registers, Turns::free},
    Shape{ 192,  128,    2,    128,  2, 2,  QueryHome::shared,    Turns::rotating},
    Shape{ 192,  192,    2,     96,  2, 2,  QueryHome::shared,    Turns::rotating},
    Shape{ 256,  256,    2,     80,  2, 2,  QueryHome::shared,    Turns::rotating},
};
// clang-format on

}  // namespace pagewarp::gpu::fwd
