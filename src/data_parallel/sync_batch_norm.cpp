#include "data_parallel/sync_batch_norm.h"

#include <braid/data_parallel/sync_batch_norm.h>

#include "data_parallel/global_batch_norm.h"
#include "data_parallel/replica.h"
#include "nn/parameter_state.h"
#include "torch_internals/dispatch_modes.h"
#include "torch_internals/script_function.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include <functional>

namespace braid::detail {
namespace {

/// The peers of the batch norm whose running mean `tensor` is, or null.
std::shared_ptr<BatchNormPeers> peers_of(const at::Tensor& tensor) {
  const bool is_marked = tensor.defined() && tensor.key_set().has(kMarkedTensorKey);
  const ParameterState* const state = is_marked ? find_state(tensor) : nullptr;
  return state != nullptr ? state->batch_norm : nullptr;
}

/// The member that a stock batch norm passes as its running mean. Null for any other module.
at::Tensor* running_mean_of(torch::nn::Module& module) {
  if (auto* const stock = module.as<torch::nn::BatchNorm1d>()) return &stock->running_mean;
  if (auto* const stock = module.as<torch::nn::BatchNorm2d>()) return &stock->running_mean;
  if (auto* const stock = module.as<torch::nn::BatchNorm3d>()) return &stock->running_mean;
  return nullptr;
}

using ModuleVisitor = std::function<void(const std::string& name, torch::nn::Module& module)>;

/// Unlike `Module::apply`, this takes a root that no shared pointer owns.
void visit_modules(torch::nn::Module& root, const std::string& prefix, const ModuleVisitor& visit) {
  visit(prefix, root);
  for (const auto& item : root.named_modules(prefix, /*include_self=*/false)) visit(item.key(), *item.value());
}

/// The module's own tensors that can be a running mean. Only `batch_norm` tells which one is.
Tensors possible_running_means(torch::nn::Module& module) {
  if (const at::Tensor* const stock = running_mean_of(module)) return {*stock};
  Tensors buffers = module.buffers(/*recurse=*/false);
  std::erase_if(buffers, [](const at::Tensor& one) { return one.dim() != 1 || !one.is_floating_point(); });
  return buffers;
}

at::Tensor synchronised_batch_norm(c10::DispatchKeySet keys, const at::Tensor& input,
                                   const std::optional<at::Tensor>& weight, const std::optional<at::Tensor>& bias,
                                   const std::optional<at::Tensor>& running_mean,
                                   const std::optional<at::Tensor>& running_var, bool training, double momentum,
                                   double eps, bool cudnn_enabled) {
  const auto peers = peers_of(running_mean.value_or(at::Tensor()));
  // The tracer records the call as it is, and each replay comes here again.
  if (!peers || !training || tracing()) {
    return at::_ops::batch_norm::redispatch(keys.remove(kMarkedTensorKey), input, weight, bias, running_mean,
                                            running_var, training, momentum, eps, cudnn_enabled);
  }
  const torch::nn::Module* const bare = peers->without_statistics;
  if (bare != nullptr && !bare->is_training())
    return at::batch_norm(input, weight, bias, {}, {}, training, momentum, eps, cudnn_enabled);
  return global_batch_norm(input,
                           {.weight = weight.value_or(at::Tensor()),
                            .bias = bias.value_or(at::Tensor()),
                            .running_mean = bare != nullptr ? at::Tensor() : *running_mean,
                            .running_var = running_var.value_or(at::Tensor()),
                            .momentum = momentum,
                            .eps = eps},
                           peers);
}

torch::Library intercept_batch_norm() {
  torch::Library library(torch::Library::IMPL, "aten", kMarkedTensorKey, __FILE__, __LINE__);
  library.impl("batch_norm", synchronised_batch_norm);
  return library;
}

void mark_batch_norms(torch::nn::Module& root, const std::string& prefix, const Group& group) {
  static const torch::Library at_first_use = intercept_batch_norm();
  for (const Parameter& parameter : parameters(root)) {
    if (state_of(parameter).on_gradient)
      throw UsageError("the model is under DataParallel already; call sync_batch_norm before you wrap it");
  }
  visit_modules(root, prefix, [&](const std::string& path, torch::nn::Module& module) {
    const std::string name = path.empty() ? module.name() : path;
    // After a few calls, TorchScript's executor would replace `batch_norm`, and hand it copies without the mark.
    if (const auto* const wrapper = module.as<ScriptModuleImpl>()) stop_optimising(wrapper->script());
    at::Tensor* const stock = running_mean_of(module);
    const bool is_bare = stock != nullptr && !stock->defined();
    if (is_bare) *stock = at::empty({0});

    const Tensors means = possible_running_means(module);
    if (means.empty() && module.name().find("BatchNorm") != std::string::npos && module.children().empty()) {
      throw UsageError(
          "cannot synchronise '{}', which is no stock C++ module and has no running statistics; make it with "
          "track_running_stats",
          name);
    }
    for (const at::Tensor& mean : means) {
      if (const auto earlier = peers_of(mean)) {
        if (earlier->group == group) continue;  // The model holds this module twice.
        throw UsageError("'{}' is synchronised already; call sync_batch_norm once for a model", name);
      }
      state_of(Parameter(mean)).batch_norm = std::make_shared<BatchNormPeers>(
          BatchNormPeers{name, group.tagged(fmt::format("batch norm '{}'", name)), is_bare ? &module : nullptr});
      add_dispatch_key(mean, kMarkedTensorKey);
    }
  });
}

/// Data parallelism and the program use `group` at times of their own.
Group own_group(const Group& group) { return group.split(0, "synchronised batch norm of " + group.name()); }

}  // namespace

void link_batch_norms(torch::nn::Module& module, const std::weak_ptr<Replica>& replica) {
  visit_modules(module, "", [&](const std::string& /*name*/, torch::nn::Module& part) {
    for (const at::Tensor& mean : possible_running_means(part)) {
      if (const auto peers = peers_of(mean)) peers->replica = replica;
    }
  });
}

}  // namespace braid::detail

namespace braid {

void sync_batch_norm(torch::nn::Module& module, const Group& group) {
  detail::mark_batch_norms(module, "", detail::own_group(group));
}

void sync_batch_norm(const torch::jit::Module& module, const Group& group) {
  sync_batch_norm(ScriptModule(module), group);
}

void sync_batch_norm(const Layers& layers, const Group& group) {
  const Group own = detail::own_group(group);
  for (Layer layer : layers)
    layer.when_built([own](Layer& built) { detail::mark_batch_norms(built.module(), built.prefix(), own); });
}

}  // namespace braid
