#include "autograd/tape.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <span>
#include <utility>

namespace braid::ops::detail {
namespace {

thread_local Tape* running_tape = nullptr;

auto with_tape(Tape* tape) {
  return c10::make_scope_exit([outer = std::exchange(running_tape, tape)] { running_tape = outer; });
}

int64_t versions_of(const std::vector<at::Tensor>& tensors) {
  int64_t sum = 0;
  for (const at::Tensor& tensor : tensors) sum += tensor.defined() ? tensor._version() : 0;
  return sum;
}

/// Whether the call draws random numbers. Skipping it would change those of the calls after it.
bool has_dropout(const c10::OperatorHandle& op, const c10::Stack& stack, size_t first) {
  const std::optional<int> index = op.schema().argumentIndexWithName("dropout_p");
  return index && stack[first + *index].toDouble() > 0;
}

void taped_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const size_t first = stack->size() - op.schema().arguments().size();
  if (running_tape == nullptr) return op.redispatchBoxed(below, stack);
  if (has_dropout(op, *stack, first)) {
    const auto untaped = with_tape(nullptr);
    return op.redispatchBoxed(below, stack);
  }

  // A GPU's attention also returns its lengths, which the tape holds as tensors.
  const auto compute = [&] {
    op.redispatchBoxed(below, stack);
    std::vector<at::Tensor> returned;
    for (const c10::IValue& result : std::span(*stack).subspan(first))
      returned.push_back(result.isTensor() ? result.toTensor() : at::scalar_tensor(result.toInt(), at::kLong));
    return returned;
  };
  const std::vector<at::Tensor> results = taped(op.schema().name(), compute, Keeping::Copies);
  stack->resize(first);
  for (const c10::Argument& result : op.schema().returns()) {
    const at::Tensor& value = results[stack->size() - first];
    stack->push_back(result.type() == c10::TensorType::get() ? c10::IValue(value) : value.item<int64_t>());
  }
}

// BackendSelect is the one dispatch key that lies below autograd, is on for every call, and these operators leave free.
torch::Library tape_aten_operators() {
  auto library = MAKE_TORCH_LIBRARY_IMPL(aten, BackendSelect);
  for (const char* name : {"mm", "addmm", "bmm", "baddbmm", "convolution",
                           "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention",
                           "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_efficient_attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&taped_kernel>());
  }
  return library;
}

}  // namespace

void Tape::record(c10::function_ref<void()> function) {
  static const torch::Library at_first_use = tape_aten_operators();
  recording_ = true;
  const auto scope = with_tape(this);
  function();
}

void Tape::replay(c10::function_ref<void()> function) {
  recording_ = false;
  const auto scope = with_tape(this);
  function();
}

std::vector<at::Tensor> taped(std::string_view name, Tape::Compute compute, Keeping keeping) {
  Tape* const tape = running_tape;
  if (tape == nullptr || name.find(tape->word_) == std::string_view::npos) return compute();
  const auto only_the_outermost = with_tape(nullptr);

  if (tape->recording_) {
    std::vector<at::Tensor> results = compute();
    Tape::Entry& entry = tape->entries_.emplace_back(Tape::Entry{name});
    for (const at::Tensor& result : results)
      entry.results.push_back(!result.defined()            ? result
                              : keeping == Keeping::Copies ? result.clone()
                                                           : result.detach());
    entry.versions = versions_of(entry.results);
    return results;
  }
  if (tape->entries_.empty() || tape->entries_.front().name != name) {
    tape->entries_.clear();
    return compute();
  }
  Tape::Entry entry = std::move(tape->entries_.front());
  tape->entries_.pop_front();
  if (entry.versions != versions_of(entry.results)) return compute();
  return std::move(entry.results);
}

}  // namespace braid::ops::detail
