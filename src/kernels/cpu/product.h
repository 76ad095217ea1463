#pragma once

#include "kernels/cpu/elements.h"

#include <cstdint>

namespace braid::ops::cpu {

/// One of its strides is 1.
using Factor = Strided<Source>;

/// `output` [rows, columns] = `left` [rows, depth] times `right` [depth, columns], plus `addend`. No side is 0.
struct Product {
  int64_t rows, columns, depth;
  Factor left, right;      ///< Both have one dtype.
  Factor addend;           ///< All zeros for none. Its rows are contiguous, and it may be the output.
  Strided<Target> output;  ///< Its rows are contiguous. A bfloat16 output is the float32 sum, rounded once.
  Arithmetic arithmetic = Arithmetic::Float32;

  Product part(int64_t top, int64_t first, int64_t height, int64_t width) const {
    return {height,
            width,
            depth,
            left.from(top, 0),
            right.from(0, first),
            addend.from(top, first),
            output.from(top, first),
            arithmetic};
  }
};

/// Runs on the calling thread. An element's terms are added in one order, whichever `part` of a product has it.
void product(const Product& whole);

}  // namespace braid::ops::cpu
