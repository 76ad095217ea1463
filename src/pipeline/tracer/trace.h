#pragma once

#include <braid/comm/types.h>

#include "torch_internals/dispatch_modes.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace braid::detail::tracer {

/// All that there is to a tensor but its elements.
struct Form {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  at::ScalarType dtype = at::kFloat;
  at::Device device = at::kCPU;

  static Form of(const at::Tensor& tensor) {
    return {tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type(), tensor.device()};
  }
  at::TensorOptions options() const { return at::TensorOptions(dtype).device(device); }
  bool operator==(const Form&) const = default;
};

/// In place of a value's index: an undefined tensor, or a result that is one of the arguments.
inline constexpr int kNoValue = -1;

struct Value {
  Form form;
  int root = kNoValue;  ///< The first value that had this memory: this one, unless it is a view.
  at::Tensor held;      ///< A parameter, a buffer or a constant. Any stage can have it without being sent it.
  std::string name;     ///< Of a parameter or a buffer.
};

/// One operator, as `forward` called it.
struct Call {
  c10::OperatorHandle op;
  c10::Stack arguments;      ///< Their tensors only mark the places of `inputs`.
  std::vector<int> inputs;   ///< In the order of `map_tensors`.
  std::vector<int> outputs;  ///< Likewise.
  std::vector<int> written;  ///< The inputs that it changes in place.
  bool grad_mode = true;
  DispatchModes modes;
};

/// One run of a `forward`, at one shape.
struct Trace {
  std::vector<Value> values;
  std::vector<Call> calls;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<size_t> markers;  ///< For each `pipe_split`, the number of calls before it.

  /// The tensors that `forward` read and that are neither its inputs nor registered, with their versions then.
  std::vector<std::pair<at::Tensor, int64_t>> constants;
};

/// `value` with `function` applied to each defined tensor, those in lists too.
template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::List<c10::IValue> mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

template <typename Function>
c10::Stack map_tensors(c10::Stack stack, const Function& function) {
  for (c10::IValue& value : stack) value = map_tensors(value, function);
  return stack;
}

inline Tensors tensors_in(const c10::Stack& stack) {
  Tensors found;
  map_tensors(stack, [&found](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

/// `stack` with `tensors` in the places of its own.
inline c10::Stack with_tensors(const c10::Stack& stack, const Tensors& tensors) {
  auto next = tensors.begin();
  return map_tensors(stack, [&next](const at::Tensor& /*old*/) { return *next++; });
}

}  // namespace braid::detail::tracer
