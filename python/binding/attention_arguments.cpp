// What is generated from the table of options: the schemas, their reading, and Python's copy.
#include "attention_arguments.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <sstream>
#include <type_traits>
#include <utility>
#include <variant>

namespace pagewarp::binding {
namespace {

static_assert(std::ranges::is_sorted(kOptions, {}, &Option::group),
              "a longer schema must begin with the shorter ones");

/// How a member of some type appears in a schema, on the stack, and as a default in JSON.
template <class Value>
struct Kind;

template <>
struct Kind<Tensor> {
  static std::string declare(const std::string& name) { return "Tensor? " + name; }
  static void print(std::ostream& json, const Tensor& /*absent*/) { json << "null"; }
};

template <>
struct Kind<bool> {
  static std::string declare(const std::string& name) { return "bool " + name; }
  static bool take(Stack& stack) { return stack.take<bool>(); }
  static void print(std::ostream& json, bool value) { json << std::boolalpha << value; }
};

template <>
struct Kind<int64_t> {
  static std::string declare(const std::string& name) { return "int " + name; }
  static int64_t take(Stack& stack) { return stack.take<int64_t>(); }
  static void print(std::ostream& json, int64_t value) { json << value; }
};

template <>
struct Kind<int32_t> : Kind<int64_t> {
  static int32_t take(Stack& stack) { return saturated(stack.take<int64_t>()); }
};

template <>
struct Kind<float> {
  static std::string declare(const std::string& name) { return "float " + name; }
  static float take(Stack& stack) { return static_cast<float>(stack.take<double>()); }
  static void print(std::ostream& json, float value) { json << std::showpoint << value; }
};

template <>
struct Kind<std::optional<float>> {
  static std::string declare(const std::string& name) { return "float? " + name; }
  static std::optional<float> take(Stack& stack) { return stack.take<std::optional<double>>(); }
  static void print(std::ostream& json, std::optional<float> /*absent*/) { json << "null"; }
};

/// Two integers, which the dispatcher passes much faster than a list.
template <>
struct Kind<Window> {
  static std::string declare(const std::string& name) {
    return "int " + name + "_left, int " + name + "_right";
  }
  static Window take(Stack& stack) {
    return {.left = stack.take<int64_t>(), .right = stack.take<int64_t>()};
  }
  static void print(std::ostream& json, Window value) {
    json << '[' << value.left << ", " << value.right << ']';
  }
};

/// Its members, one after another.
template <>
struct Kind<CustomMask> {
  static std::string declare(const std::string& name) {
    return "Tensor? " + name + "_intervals, SymInt " + name + "_keys, Tensor? " + name +
           "_blocks, Tensor? " + name + "_bitmaps, Tensor? " + name + "_seen";
  }
  static void print(std::ostream& json, const CustomMask& /*absent*/) { json << "null"; }
};

std::string declaration(const Option& option) {
  if (option.has(kSymbolic)) return std::string("SymInt ") + option.name;
  return std::visit(
      [&]<class Value>(Value AttentionCall::*) { return Kind<Value>::declare(option.name); },
      option.member);
}

Tensor view_for(const Option& option, TorchTensor& tensor) {
  if (option.has(kGapless)) return gapless_view_of(tensor, option.name);
  if (option.has(kMayBeScalar)) return descale_view_of(tensor, option.name);
  return view_of(tensor, option.name);
}

/// Returns JSON: a row for each option, with its default and the traits that Python acts on.
void attention_options_op(Stack& stack) {
  const AttentionCall defaults{};
  std::ostringstream json;
  for (const Option& option : kOptions) {
    json << (&option == kOptions.data() ? '[' : ',') << R"({"name": ")" << option.name
         << R"(", "group": )" << static_cast<int>(option.group) << R"(, "default": )";
    std::visit([&]<class Value>(
                   Value AttentionCall::* member) { Kind<Value>::print(json, defaults.*member); },
               option.member);
    for (const auto& [trait, name] :
         {std::pair{kHint, "hint"}, std::pair{kNoBackward, "no_backward"},
          std::pair{kFactor, "factor"}, std::pair{kMeansCache, "means_cache"}}) {
      json << R"(, ")" << name << R"(": )" << std::boolalpha << option.has(trait);
    }
    json << '}';
  }
  stack.give(as_bytes(json.str() + ']'));
}

}  // namespace

std::string AttentionArguments::schema(Groups groups) {
  std::string text = groups.last == Group::new_tokens ? "Tensor q, Tensor(k!) k, Tensor(v!) v"
                                                      : "Tensor q, Tensor k, Tensor v";
  for (const Option& option : kOptions) {
    if (groups.has(option.group)) text += ", " + declaration(option);
  }
  return text;
}

AttentionArguments::AttentionArguments(Stack& stack, Groups groups)
    : q_(stack.take_tensor()), k_(stack.take_tensor()), v_(stack.take_tensor()) {
  // Unrolled, the table folds into straight code, which saves 0.1 microseconds a call.
#pragma GCC unroll 64
  for (size_t i = 0; i < kOptions.size(); ++i) {
    if (!groups.has(kOptions[i].group)) continue;
    std::visit(
        [&]<class Value>(Value AttentionCall::* member) {
          if constexpr (std::is_same_v<Value, Tensor>) {
            tensors_[i] = stack.take_optional_tensor();
          } else if constexpr (std::is_same_v<Value, CustomMask>) {
            take_mask(stack);
          } else {
            call_.*member = Kind<Value>::take(stack);
          }
        },
        kOptions[i].member);
  }
}

void AttentionArguments::take_mask(Stack& stack) {
  mask_.intervals = stack.take_optional_tensor();
  call_.mask.keys = stack.take<int64_t>();
  mask_.blocks = stack.take_optional_tensor();
  mask_.bitmaps = stack.take_optional_tensor();
  mask_.seen = stack.take_optional_tensor();
}

void AttentionArguments::view_mask() {
  call_.mask.intervals = view_of(mask_.intervals, "mask.intervals");
  call_.mask.blocks = view_of(mask_.blocks, "mask.blocks");
  call_.mask.bitmaps = view_of(mask_.bitmaps, "mask.bitmaps");
  call_.mask.seen = view_of(mask_.seen, "mask.seen");
}

AttentionCall& AttentionArguments::views() {
  AttentionArgs& args = call_;
  args.q = view_of(q_, "q");
  args.k = view_of(k_, "k");
  args.v = view_of(v_, "v");
#pragma GCC unroll 64
  for (size_t i = 0; i < kOptions.size(); ++i) {
    if (!tensors_[i]) continue;
    const Option& option = kOptions[i];
    call_.*std::get<Tensor AttentionCall::*>(option.member) = view_for(option, tensors_[i]);
  }
  if (mask_.intervals || mask_.blocks || mask_.bitmaps || mask_.seen) view_mask();
  return call_;
}

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) { library.def("attention_options() -> int[]"); }

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("attention_options", boxed<attention_options_op>);
}

}  // namespace pagewarp::binding
