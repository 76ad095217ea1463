#pragma once

// The memory that the CPU's kernels read and write, and the instructions with which they multiply.

#include <cstdint>
#include <type_traits>

namespace braid::ops::cpu {

/// The upper half of a float32.
enum class Bfloat16 : uint16_t {};

/// A pointer to float32 or to bfloat16 elements. `Float` is `float` or `const float`.
template <typename Float>
class Elements {
  template <typename T>
  using Like = std::conditional_t<std::is_const_v<Float>, const T, T>;

 public:
  Elements() = default;
  // NOLINTBEGIN(google-explicit-constructor): these are the conversions of a pointer.
  Elements(Float* data) : data_(data) {}
  Elements(Like<Bfloat16>* data) : data_(data), is_bfloat16_(true) {}
  operator Elements<const float>() const
    requires(!std::is_const_v<Float>)
  {
    return is_bfloat16_ ? Elements<const float>(as<Bfloat16>()) : as<float>();
  }
  // NOLINTEND(google-explicit-constructor)

  explicit operator bool() const { return data_ != nullptr; }
  bool is_bfloat16() const { return is_bfloat16_; }
  Elements operator+(int64_t count) const {
    return is_bfloat16_ ? Elements(as<Bfloat16>() + count) : Elements(as<float>() + count);
  }

  /// `T` is the type of the elements.
  template <typename T>
  Like<T>* as() const {
    return static_cast<Like<T>*>(data_);
  }

 private:
  Like<void>* data_ = nullptr;
  bool is_bfloat16_ = false;
};

using Source = Elements<const float>;
using Target = Elements<float>;

/// A matrix in someone else's memory. A stride is an int64_t, or a constant's type where that saves registers.
template <typename Pointer, typename RowStride = int64_t, typename ColumnStride = int64_t>
struct Strided {
  Pointer data{};
  RowStride row_stride{};
  ColumnStride column_stride{};

  Pointer at(int64_t row, int64_t column = 0) const { return data + (row * row_stride + column * column_stride); }
  Strided from(int64_t row, int64_t column = 0) const { return {at(row, column), row_stride, column_stride}; }
  Strided<Pointer, ColumnStride, RowStride> transposed() const { return {data, column_stride, row_stride}; }
};

/// How a kernel multiplies matrices. The sums are float32 in both cases.
enum class Arithmetic : uint8_t {
  Float32,  ///< One fused multiply-add for each term. A bfloat16 factor is widened.
  /// One dot-product instruction for two terms, of bfloat16 factors. With AVX-512 this needs `has_bfloat16_products`.
  /// Every other target emulates the instruction, slowly, so that the tests can run on any processor.
  Bfloat16Pairs,
};

}  // namespace braid::ops::cpu
