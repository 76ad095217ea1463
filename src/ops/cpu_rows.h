#pragma once

// Tensors as the float32 rows that the CPU's row kernels take. A bfloat16 row is widened just before a kernel reads it
// and rounded just after a kernel has written it, so its float32 form never leaves the cache.

#include "kernels/cpu/rows.h"
#include "ops/cpu_kernels.h"
#include "ops/dispatch.h"

#include <ATen/ATen.h>

#include <utility>
#include <vector>

namespace braid::ops::detail {

/// One row in float32, for as long as this object lives. A float32 row is used where it lies.
class WideRow {
 public:
  enum Access : uint8_t { Read = 1, Write = 2, Update = Read | Write };

  WideRow(cpu::Target row, int64_t size, Access access) : row_(row), size_(size), access_(access) {
    if (row.is_bfloat16()) take_copy();
  }

  WideRow(const WideRow&) = delete;
  WideRow& operator=(const WideRow&) = delete;

  ~WideRow() {
    if (row_.is_bfloat16()) return_copy();
  }

  // NOLINTNEXTLINE(google-explicit-constructor): the row is passed to kernels as a pointer.
  operator float*() { return row_.is_bfloat16() ? copy_.data() : row_.as<float>(); }

 private:
  /// The memory of this thread's earlier copies.
  static std::vector<std::vector<float>>& spare() {
    thread_local std::vector<std::vector<float>> copies;
    return copies;
  }

  C10_NOINLINE void take_copy() {
    if (!spare().empty()) {
      copy_ = std::move(spare().back());
      spare().pop_back();
    }
    if (std::ssize(copy_) < size_) copy_.resize(size_);
    if ((access_ & Read) != 0) cpu::convert(row_, copy_.data(), size_);
  }

  C10_NOINLINE void return_copy() {
    if ((access_ & Write) != 0) cpu::convert(copy_.data(), row_, size_);
    spare().push_back(std::move(copy_));
  }

  cpu::Target row_;
  int64_t size_;
  Access access_;
  std::vector<float> copy_;
};

/// A tensor as contiguous rows along its last dimension: the tensor itself if it is that already. Without a tensor,
/// every row is null.
class Rows {
 public:
  Rows() = default;
  explicit Rows(const at::Tensor& tensor)
      : tensor_(tensor.contiguous()), data_(elements_of(tensor_)), width_(tensor_.size(-1)) {}

  /// New rows, like those of `like` but `width` long.
  static Rows blank(const at::Tensor& like, int64_t width) { return Rows(like.new_empty(with_width(like, width))); }

  const at::Tensor& tensor() const { return tensor_; }
  int64_t count() const { return tensor_.numel() / width_; }
  int64_t width() const { return width_; }

  WideRow read(int64_t row) const { return {data_ + row * width_, width_, WideRow::Read}; }
  WideRow write(int64_t row) const { return {data_ + row * width_, width_, WideRow::Write}; }
  WideRow update(int64_t row) const { return {data_ + row * width_, width_, WideRow::Update}; }
  /// A row of a float32 tensor.
  float* operator[](int64_t row) const {
    TORCH_INTERNAL_ASSERT(!data_.is_bfloat16());
    return data_.as<float>() + row * width_;
  }

  template <typename Body>
  void for_each(const Body& body) const {
    parallel_each(count(), width_, body);
  }

 private:
  at::Tensor tensor_;
  cpu::Target data_;
  int64_t width_ = 0;
};

}  // namespace braid::ops::detail
