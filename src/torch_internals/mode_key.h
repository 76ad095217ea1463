#pragma once

// One dispatch key serves every mode of braid's that intercepts only a few operators. Each mode registers kernels for
// its own operators, which pass a call on while that mode is off.

#include "torch_internals/dispatch_modes.h"

#include <torch/library.h>

namespace braid::detail {

/// Returns a library for a mode's kernels on `kModeKey`, for operators of the namespace `space`.
inline torch::Library mode_library(const char* space) {
  static const torch::Library others = [] {
    torch::Library library(torch::Library::IMPL, "_", kModeKey, __FILE__, __LINE__);
    library.fallback(torch::CppFunction::makeFallthrough());
    return library;
  }();
  return {torch::Library::IMPL, space, kModeKey, __FILE__, __LINE__};
}

}  // namespace braid::detail
