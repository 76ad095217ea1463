#pragma once

#include <braid/comm/types.h>

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>
#include <torch/nn/module.h>

#include <memory>
#include <utility>
#include <vector>

namespace braid::detail {

/// What a module's forward sees besides its inputs and parameters: the thread's modes, the random generators and the
/// buffers.
class Surroundings {
 public:
  /// Runs `forward`, and notes what it saw. Of generators and buffers it keeps a copy only of those that changed.
  Surroundings(const torch::nn::Module& module, const Tensors& inputs, c10::function_ref<void()> forward);

  /// Runs `forward` in the noted surroundings, and then puts back the present ones.
  void reenact(c10::function_ref<void()> forward) const;

 private:
  at::ThreadLocalState thread_;
  bool plain_operators_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

}  // namespace braid::detail
