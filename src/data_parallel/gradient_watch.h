#pragma once

#include <braid/nn/parameter.h>

#include "torch_internals/autograd.h"

#include <cstdint>
#include <functional>

namespace braid::detail {

/// Calls a function whenever backward has added to a parameter's gradient, for as long as this object lives. That
/// includes an operator that adds to `.grad()` by itself, and a parameter that is frozen now and thawed later.
class GradientWatch {
 public:
  GradientWatch(const Parameter& parameter, std::function<void()> on_gradient);
  GradientWatch(const GradientWatch&) = delete;
  GradientWatch& operator=(const GradientWatch&) = delete;
  ~GradientWatch();

  /// Throws if the parameter has slipped away, as it does by changing its dtype or device.
  void check() const;

 private:
  Parameter parameter_;
  NodePtr accumulator_;
  uintptr_t key_ = 0;
};

}  // namespace braid::detail
