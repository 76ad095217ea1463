#pragma once

#include <braid/nn/parameter.h>

#include <functional>

namespace braid::detail {

/// `DataParallel`'s hold on one parameter. While this object lives, the parameter is placed as replicated over `group`,
/// and `on_gradient` is called whenever backward has added to its gradient. That includes an operator that adds to
/// `.grad()` by itself, a parameter that is thawed later, and one that `torch::load` or `Module::to` has changed. An
/// operator that makes the first gradient calls `zeroed_room` for the memory to make it in.
class ReplicatedParameter {
 public:
  ReplicatedParameter(Parameter parameter, Group group, std::function<void()> on_gradient,
                      std::function<at::Tensor()> zeroed_room);
  ReplicatedParameter(const ReplicatedParameter&) = delete;
  ReplicatedParameter& operator=(const ReplicatedParameter&) = delete;
  ~ReplicatedParameter();

 private:
  Parameter parameter_;
  Group group_;
};

}  // namespace braid::detail
