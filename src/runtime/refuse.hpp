// How a call is refused. A message names the argument, the value given and what would be accepted.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>

namespace pagewarp {

/// Throws the parts, joined. Cold and out of line, so that a check which passes costs one branch.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  message.imbue(std::locale::classic());
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace pagewarp
