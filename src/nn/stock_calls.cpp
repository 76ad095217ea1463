#include "nn/stock_calls.h"

#include "nn/parameter_state.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <span>
#include <unordered_map>

namespace braid::detail {
namespace {

bool is_marked(const c10::IValue& value) {
  if (value.isTensorList()) return std::ranges::any_of(value.toListRef(), is_marked);
  return value.isTensor() && value.toTensor().defined() && value.toTensor().key_set().has(kPartialGradientKey);
}

std::span<const c10::IValue> arguments_of(const c10::OperatorHandle& op, const c10::Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

void call_unmarked(const c10::OperatorHandle& op, c10::Stack* stack) {
  const WithoutDispatchKey below(kPartialGradientKey);
  op.callBoxed(stack);
}

// `clip_grad_norm_` takes the norm, or the absolute values, of `grad().data()`. A program that asks the gradient itself
// for its norm gets that of its box.
void refuse_clipping(const c10::OperatorHandle& op, c10::Stack* stack) {
  if (!is_data_alias(arguments_of(op, stack).front().toTensor())) return call_unmarked(op, stack);
  throw UsageError(
      "this rank has only a part of the model's gradient, so torch::nn::utils::clip_grad_norm_ would clip by a wrong "
      "norm; call braid::clip_gradient_norm, or braid::gradient_norm for the norm alone");
}

// LBFGS joins the gradients with `cat`, and takes dot products of the result before it changes a weight.
void refuse_dot_product(const c10::OperatorHandle& /*op*/, c10::Stack* /*stack*/) {
  throw UsageError(
      "this rank has only a part of the model's gradient, so a dot product with it, such as LBFGS takes, would be "
      "wrong; use an elementwise optimiser such as braid::AdamW, or take whole gradients with Parameter::gather");
}

// An optimiser may add weight decay to a gradient, or join gradients, before it uses them.
void pass_mark_on(const c10::OperatorHandle& op, c10::Stack* stack) {
  call_unmarked(op, stack);
  add_dispatch_key(stack->back().toTensor(), kPartialGradientKey);
}

/// The step sizes that are being watched, by the memory of their shards.
struct StepSizes {
  std::mutex mutex;
  std::unordered_map<const void*, double> by_storage;
};

StepSizes& step_sizes() {
  static auto* const all = new StepSizes();  // A static model may outlive any destructor.
  return *all;
}

void note_step_size(const at::Tensor& shard, const c10::IValue& factor) {
  const std::scoped_lock lock(step_sizes().mutex);
  const auto watched = step_sizes().by_storage.find(storage_id(shard));
  if (watched != step_sizes().by_storage.end() && factor.isDouble()) watched->second = factor.toDouble();
}

[[noreturn]] void refuse_loaded_state() {
  throw UsageError(
      "the optimiser's state comes from torch::load, but each rank has only a part of the model, so that state may be "
      "another rank's; add the optimiser to a braid::State, and use braid::save_checkpoint and braid::load_checkpoint");
}

// Every stock optimiser adds the gradient, or its square, into its state in place. It then adds the gradient or that
// state, times a step size, to the weight.
void watch_update(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const at::Tensor& updated = arguments[0].toTensor();
  if (is_marked(arguments[1]) && updated.has_storage()) {
    const bool is_state = !updated.requires_grad() && updated.storage().unique();
    if (is_state && is_deserialized(updated)) refuse_loaded_state();
    if (is_state) add_dispatch_key(updated, kPartialGradientKey);
    if (!is_state) note_step_size(updated, arguments.back());
  }
  call_unmarked(op, stack);
}

// At start-up, so that the ranks that a launcher forks share the dispatcher's tables.
const std::array<torch::Library, 2> kInterception = [] {
  using torch::CppFunction;
  torch::Library others(torch::Library::IMPL, "_", kPartialGradientKey, __FILE__, __LINE__);
  others.fallback(CppFunction::makeFallthrough());
  torch::Library aten(torch::Library::IMPL, "aten", kPartialGradientKey, __FILE__, __LINE__);
  for (const char* name : {"norm.Scalar", "abs"})
    aten.impl(name, CppFunction::makeFromBoxedFunction<&refuse_clipping>());
  aten.impl("dot", CppFunction::makeFromBoxedFunction<&refuse_dot_product>());
  for (const char* name : {"add.Tensor", "cat"}) aten.impl(name, CppFunction::makeFromBoxedFunction<&pass_mark_on>());
  for (const char* name : {"add_.Tensor", "addcmul_", "addcdiv_", "lerp_.Scalar"}) {
    aten.impl(name, CppFunction::makeFromBoxedFunction<&watch_update>());
  }
  return std::array{std::move(others), std::move(aten)};
}();

/// LibTorch asks each child whether it is serialisable, both to save and to load its parent. `clone` refuses a module
/// that has gained a child.
class SerializationGuard : public torch::nn::Module {
 public:
  explicit SerializationGuard(std::string parameter) : Module("braid::Distributed"), parameter_(std::move(parameter)) {}

  bool is_serializable() const override {
    throw UsageError(
        "the module does not hold the whole value of '{}', so torch::save and torch::load would be wrong; save a plain "
        "module that braid::gather_model has filled, load before you distribute, or use braid::save_checkpoint",
        parameter_);
  }

 private:
  std::string parameter_;
};

bool is_sharded(const Parameter& parameter) {
  return std::ranges::any_of(parameter.placements(),
                             [](const Placement& on) { return on.sharded && on.group.size() > 1; });
}

}  // namespace

void mark_partial_gradient(const Parameter& parameter) {
  const at::Tensor& gradient = parameter.local().grad();
  if (gradient.defined()) add_dispatch_key(gradient, kPartialGradientKey);
}

void mark_gradient_if_sharded(const Parameter& parameter) {
  if (is_sharded(parameter)) mark_partial_gradient(parameter);
}

std::shared_ptr<const double> watch_step_size(const at::Tensor& shard) {
  const std::scoped_lock lock(step_sizes().mutex);
  // The deleter keeps the memory alive, so that no other tensor's gets its address.
  return {&step_sizes().by_storage[storage_id(shard)], [shard](const double* /*step_size*/) {
            const std::scoped_lock erasing(step_sizes().mutex);
            step_sizes().by_storage.erase(storage_id(shard));
          }};
}

void guard_serialization(const Layer& layer) {
  constexpr const char* kChild = "braid_distributed";
  for (const auto& module : layer.module().named_modules(layer.prefix())) {
    for (const auto& own : module.value()->named_parameters(/*recurse=*/false)) {
      if (!own.value().defined() || module.value()->named_children().contains(kChild)) continue;
      const Parameter parameter(own.value(), qualified_name(module.key(), own.key()));
      if (!is_sharded(parameter) && parameter.local().is_same(parameter.tensor())) continue;
      module.value()->register_module(kChild, std::make_shared<SerializationGuard>(parameter.name()));
    }
  }
}

}  // namespace braid::detail
