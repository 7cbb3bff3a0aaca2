// The arguments that attention's operators begin with: q, k, v and the options up to some group.
#pragma once

#include <array>
#include <string>

#include "attention_options.hpp"
#include "stack.hpp"

namespace pagewarp::binding {

class AttentionArguments {
 public:
  /// Their part of a schema. With new tokens, k and v are written.
  static std::string schema(Groups groups);

  /// That of the operator `base`, or of its twin.
  static std::string name(const std::string& base, Flex flex) {
    return flex == Flex::with ? "flex_" + base : base;
  }

  /// Takes them off the stack, and checks none.
  AttentionArguments(Stack& stack, Groups groups);

  /// Refuses a tensor that a view cannot describe. The views are valid while this object lives.
  AttentionCall& views();

 private:
  struct MaskTensors {
    TorchTensor intervals;
    TorchTensor blocks;
    TorchTensor bitmaps;
    TorchTensor seen;
  };

  void take_mask(Stack& stack);
  void view_mask();

  TorchTensor q_;
  TorchTensor k_;
  TorchTensor v_;
  std::array<TorchTensor, kOptions.size()> tensors_;  ///< At the places of their options.
  MaskTensors mask_;
  AttentionCall call_;
};

}  // namespace pagewarp::binding
