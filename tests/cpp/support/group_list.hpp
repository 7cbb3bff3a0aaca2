// A list of groups with small integers in it, and the check of its results. The arrays and all the
// matrices lie in one block of bytes, so a test on a GPU copies that there and back.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pagewarp/grouped_mm.hpp"

namespace pagewarp::test {

struct GroupSize {
  int m;
  int n;
  int k;
};

struct ListCase {
  std::vector<GroupSize> sizes{};
  std::array<Major, 3> majors{Major::row, Major::column, Major::row};  ///< Of a, b and out.
  DType dtype = DType::bfloat16;
  bool float32_out = false;
  std::optional<DType> bias{};  ///< Every third group goes without.
  Activation activation = Activation::none;
  bool accumulate = false;
};

/// `sizes` in each of the major orders, with every type and epilogue option among them. Under an
/// activation, N is rounded up as that asks.
std::vector<ListCase> list_variations(const std::vector<GroupSize>& sizes);

/// Every byte that is no element is 0xff: NaN in each float type.
class GroupList {
 public:
  enum Part { kA, kB, kOut, kBias };

  explicit GroupList(ListCase list_case);

  std::vector<uint8_t>& memory() { return memory_; }

  /// The arguments for a copy of `memory()` at `base`. This writes the addresses, so it comes
  /// before the copy is made.
  GroupListArgs place(void* base, Device device);
  GroupListArgs on_host() { return place(memory_.data(), kCpu); }

  int32_t& size(int group, int axis);
  int64_t& address(Part part, int group);
  int64_t& stride(Part part, int group);

  /// The first way in which `after` is not `before` with the results of all but the `skipped`
  /// groups in it, or "" if there is none.
  std::string first_error(const std::vector<uint8_t>& before, std::vector<uint8_t> after,
                          const std::vector<int>& skipped = {}) const;

 private:
  struct Matrix {
    int64_t offset = 0;  ///< In `memory_`, or 0 if the matrix is absent.
    int64_t stride = 0;
    DType dtype = DType::float32;
    Major major{};
    int rows = 0;
    int columns = 0;

    int64_t at(int row, int column) const;
    std::vector<float> lines(const std::vector<uint8_t>& memory, Major order) const;
  };
  using Group = std::array<Matrix, 4>;

  int64_t reserve(int64_t bytes);
  Matrix add_matrix(Matrix matrix, int gap);
  void fill(const Matrix& matrix, float scale);
  std::string take_results(const Group& group, const std::vector<uint8_t>& before,
                           std::vector<uint8_t>& after) const;

  ListCase case_;
  std::vector<uint8_t> memory_;
  std::vector<Group> groups_;
  int64_t sizes_ = 0;
  std::array<int64_t, 4> addresses_{};
  std::array<int64_t, 4> strides_{};
};

}  // namespace pagewarp::test
