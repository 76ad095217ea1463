#pragma once

#include "torch_internals/dispatch_modes.h"

#include <ATen/core/Tensor.h>

#include <optional>

namespace braid::detail {

/// Spans the forward of a layer that has a compute dtype. The layer's weights and inputs are in that dtype, but its
/// buffers and constants keep theirs, and many of LibTorch's operators refuse such a mixture. While the scope is open:
///
/// - batch norm and instance norm compute with their running statistics' dtype, and so update those in float32;
/// - products, convolutions, attention and the other norms cast a mixture of dtypes to the compute dtype.
///
/// A call whose tensors have one dtype is left as it is, which is the difference from autocast.
class MixedDtypesScope {
 public:
  explicit MixedDtypesScope(at::ScalarType compute_dtype);
  MixedDtypesScope(const MixedDtypesScope&) = delete;
  MixedDtypesScope& operator=(const MixedDtypesScope&) = delete;
  ~MixedDtypesScope();

 private:
  WithDispatchModes modes_;
  std::optional<at::ScalarType> outer_;
};

}  // namespace braid::detail
