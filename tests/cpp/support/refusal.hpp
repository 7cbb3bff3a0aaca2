// Reading a refusal's message.
#pragma once

#include <stdexcept>
#include <string>

namespace pagewarp::test {

inline constexpr const char* kAccepted = "accepted";

/// The message with which `call` is refused, or `kAccepted`.
template <class Call>
std::string refusal_of(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return kAccepted;
}

}  // namespace pagewarp::test
