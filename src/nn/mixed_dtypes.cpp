#include "nn/mixed_dtypes.h"

#include "autograd/forward_context.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <array>
#include <span>

namespace braid::detail {
namespace {

// The autocast key of a device that braid does not run on. LibTorch registers nothing for the key, and whatever turns
// autocast off turns this off too.
constexpr c10::DispatchKey kMixedDtypesKey = c10::DispatchKey::AutocastIPU;

using Arguments = std::span<c10::IValue>;

DispatchModes with_mixed_dtypes() {
  DispatchModes modes = dispatch_modes();
  modes.included_ = modes.included_.add(kMixedDtypesKey);
  modes.excluded_ = modes.excluded_.remove(kMixedDtypesKey);
  return modes;
}

bool is_float_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point();
}

bool has_mixed_dtypes(Arguments arguments) {
  std::optional<at::ScalarType> first;
  const auto differs = [&first](const c10::IValue& value) {
    if (!is_float_tensor(value)) return false;
    if (!first) first = value.toTensor().scalar_type();
    return first != value.toTensor().scalar_type();
  };
  return std::ranges::any_of(arguments, [&differs](const c10::IValue& value) {
    return value.isTensorList() ? std::ranges::any_of(value.toListRef(), differs) : differs(value);
  });
}

void cast_arguments(Arguments arguments, at::ScalarType dtype) {
  for (c10::IValue& value : arguments) {
    if (is_float_tensor(value)) value = value.toTensor().to(dtype);
    if (!value.isTensorList()) continue;
    Tensors tensors = value.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = tensor.is_floating_point() ? tensor.to(dtype) : tensor;
    value = tensors;
  }
}

// Of the operator's arguments, the first `kMost` must have one dtype.
template <size_t kMost = SIZE_MAX>
void unify_dtypes(const c10::OperatorHandle& op, c10::Stack* stack) {
  const WithoutDispatchKey below(kMixedDtypesKey);
  const Arguments all = Arguments(*stack).last(op.schema().arguments().size());
  const Arguments operands = all.first(std::min(kMost, all.size()));
  const auto dtype = forward_modes().compute_dtype;
  if (dtype && has_mixed_dtypes(operands)) cast_arguments(operands, *dtype);
  op.callBoxed(stack);
}

// The arguments begin with the input, the weight, the bias and the running mean. LibTorch's kernels take a 16-bit input
// beside float32 for all the others.
void follow_statistics(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Arguments arguments = Arguments(*stack).last(op.schema().arguments().size());
  if (!is_float_tensor(arguments[3])) return unify_dtypes(op, stack);
  const WithoutDispatchKey below(kMixedDtypesKey);
  const at::ScalarType input = arguments[0].toTensor().scalar_type();
  const at::ScalarType statistics = arguments[3].toTensor().scalar_type();
  const bool keeps_input = at::isReducedFloatingType(input) && statistics == at::kFloat;
  cast_arguments(keeps_input ? arguments.subspan(1, 2) : arguments.first(3), statistics);
  op.callBoxed(stack);
  stack->back() = stack->back().toTensor().to(input);
}

// At start-up, so that the ranks that a launcher forks share the dispatcher's tables.
const std::array<torch::Library, 2> kMixedDtypes = [] {
  using torch::CppFunction;
  torch::Library others(torch::Library::IMPL, "_", kMixedDtypesKey, __FILE__, __LINE__);
  others.fallback(CppFunction::makeFallthrough());
  torch::Library aten(torch::Library::IMPL, "aten", kMixedDtypesKey, __FILE__, __LINE__);
  const auto unify = [&aten](std::initializer_list<const char*> names) {
    for (const char* name : names) aten.impl(name, CppFunction::makeFromBoxedFunction<&unify_dtypes<>>());
  };
  unify({"linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "einsum", "tensordot"});
  unify({"conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding", "conv_transpose1d",
         "conv_transpose2d.input", "conv_transpose3d.input", "convolution", "_convolution", "_convolution_mode"});
  unify({"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input", "lstm_cell", "gru_cell"});
  unify({"layer_norm", "group_norm", "prelu", "embedding_bag", "embedding_bag.padding_idx"});
  aten.impl("scaled_dot_product_attention", CppFunction::makeFromBoxedFunction<&unify_dtypes<3>>());
  for (const char* name : {"batch_norm", "instance_norm"})
    aten.impl(name, CppFunction::makeFromBoxedFunction<&follow_statistics>());
  return std::array{std::move(others), std::move(aten)};
}();

}  // namespace

MixedDtypesScope::MixedDtypesScope(at::ScalarType compute_dtype)
    : modes_(with_mixed_dtypes()), outer_(std::exchange(forward_modes().compute_dtype, compute_dtype)) {}

MixedDtypesScope::~MixedDtypesScope() { forward_modes().compute_dtype = outer_; }

}  // namespace braid::detail
