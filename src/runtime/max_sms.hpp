#pragma once

namespace pagewarp {

/// Those of a whole GH100. Workspaces are laid out for this many, whatever the card.
inline constexpr int kMaxSms = 144;

}  // namespace pagewarp
