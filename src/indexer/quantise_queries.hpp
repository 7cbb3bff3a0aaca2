// The step before `select_keys`, for the engines' layers. It is not part of the public interface.
#pragma once

#include "pagewarp/tensor.hpp"

namespace pagewarp::indexer {

struct QuantiseQueriesArgs {
  Tensor q;          ///< [tokens, heads, 128].
  Tensor weights;    ///< [tokens, heads].
  Tensor positions;  ///< int64 [tokens].
  Tensor cos_sin;    ///< [positions, 2 * pairs]: a row's cosines, then its sines.
  bool interleaved = false;
  float weight_scale = 1;
  void* codes{};            ///< e4m3, contiguous in the shape of `q`.
  float* scaled_weights{};  ///< Contiguous in the shape of `weights`.
};

/// Rotates the first columns of each head and rounds it to FP8. The head's scale moves into its
/// weight. A token whose position is outside the table gets weights of NaN.
void quantise_queries(const QuantiseQueriesArgs& args, void* stream);

}  // namespace pagewarp::indexer
