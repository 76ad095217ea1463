#pragma once

/// \file
/// Faster 3x3 convolutions on the CPU, for any model.

namespace braid::ops {

/// Makes this process's 3x3 convolutions on the CPU faster, forward and backward, with Winograd's algorithm, which
/// cuDNN uses on GPUs. The setting applies to every model, stock or TorchScript, and needs no change to it.
///
/// The algorithm takes float32 convolutions with stride, dilation and groups of 1, if they are large enough to gain.
/// Their results differ from LibTorch's only by rounding, and do not depend on the number of threads. All other
/// convolutions, and those inside a `PlainScope`, stay LibTorch's.
///
/// Enabling the setting also calls `use_caching_allocator`.
void use_fast_convolutions(bool enabled = true);

}  // namespace braid::ops
