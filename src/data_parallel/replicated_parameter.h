#pragma once

#include <braid/nn/parameter.h>

#include <functional>

namespace braid::detail {

/// `DataParallel`'s hold on one parameter. While this object lives, the parameter is placed as replicated over `group`,
/// and `on_gradient` is called whenever backward has added to its gradient. That includes an operator that adds to
/// `.grad()` by itself, a parameter that is thawed later, and one that `torch::load` or `Module::to` has changed.
class ReplicatedParameter {
 public:
  ReplicatedParameter(Parameter parameter, Group group, std::function<void()> on_gradient);
  ReplicatedParameter(const ReplicatedParameter&) = delete;
  ReplicatedParameter& operator=(const ReplicatedParameter&) = delete;
  ~ReplicatedParameter();

 private:
  Parameter parameter_;
  Group group_;
};

}  // namespace braid::detail
