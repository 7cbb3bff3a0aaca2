// The order of a matrix in memory, for the API and for device code.
#pragma once

namespace pagewarp {

/// Whether a row or a column is contiguous.
enum class Major { row, column };

}  // namespace pagewarp
