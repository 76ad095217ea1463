#pragma once

#include "pipeline/tracer/trace.h"

#include <optional>
#include <vector>

namespace braid::detail::tracer {

/// What a later layer must know to make the trace that the first is replaying. It travels behind the crossing values.
struct Signature {
  std::vector<Form> inputs;                     ///< Of the model, taken as contiguous.
  std::optional<at::ScalarType> compute_dtype;  ///< What the floating parameters have been cast to, if anything.
  int64_t fingerprint = 0;                      ///< Of the trace, so that ranks notice if theirs differ.
  int64_t generation = 0;                       ///< A trace of another generation is out of date.

  static Signature of(const Tensors& inputs, std::optional<at::ScalarType> compute_dtype);

  std::vector<int64_t> encode() const;
  /// Throws a UsageError unless `tensor` holds what `encode` returned.
  static Signature decode(const at::Tensor& tensor);
};

}  // namespace braid::detail::tracer
