#pragma once

// Between the tensors that layers pass on and the values that a TorchScript module takes and returns.

#include <braid/comm/types.h>

#include <torch/nn/module.h>

#include <functional>

namespace braid::detail {

/// Throws a UsageError if the module has nothing to train, as after `torch.jit.freeze`.
void refuse_frozen_script(const torch::jit::Module& module);

/// A script that the program calls by itself may assign new tensors to its buffers. If `module` is a ScriptModuleImpl,
/// this gives the buffers that it lists those tensors' elements, and makes them the script's buffers again.
void adopt_assigned_buffers(const torch::nn::Module& module);

/// The module, and then the arguments of its `forward`, which take `inputs` in order. A tuple takes an input for each
/// of its items, a list takes all that are left, and a number takes a tensor of one element. An undefined tensor is
/// None. The arguments that are left get their defaults.
c10::Stack script_arguments(const torch::jit::Module& module, const Tensors& inputs);

/// The tensors in a result of `forward`, in order, through tuples, lists and the values of dictionaries. None is an
/// undefined tensor, and a number is a tensor without dimensions.
Tensors script_outputs(const c10::IValue& result);

/// A copy of `value` with `function` applied to each of its tensors, in order.
c10::IValue map_script_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& function);

}  // namespace braid::detail
