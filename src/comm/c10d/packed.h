#pragma once

#include "comm/transport.h"

#include <map>

namespace braid::detail {

/// Tensors of one dtype side by side in a matrix of `rows` rows, each cut into that many equal parts. With a row for
/// each rank, that is how a list looks to a collective on one flat tensor. A lone tensor is its own matrix. With the
/// `type` kByte, the tensors may be of any.
class Packed {
 public:
  Packed(const Tensors& tensors, int64_t rows, at::ScalarType type);

  bool empty() const { return matrix_.numel() == 0; }
  const at::Tensor& matrix() const { return matrix_; }
  at::Tensor flat() const { return matrix_.view(-1); }

  /// Fills the matrix from the tensors, and returns it flat.
  at::Tensor pack() const;
  void unpack() const;

 private:
  Tensors blocks_;
  Tensors places_;
  at::Tensor matrix_;
};

/// Flat views of `rank`'s part of each output of an uneven all-gather.
Tensors output_parts(const Request& request, int rank);

/// The tensors that have elements, by the dtype in which they are reduced.
std::map<at::ScalarType, Tensors> by_reduction_type(const Tensors& tensors);

}  // namespace braid::detail
