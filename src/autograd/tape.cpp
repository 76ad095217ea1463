#include "autograd/tape.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <utility>

namespace braid::ops::detail {
namespace {

thread_local Tape* running_tape = nullptr;

auto with_tape(Tape* tape) {
  return c10::make_scope_exit([outer = std::exchange(running_tape, tape)] { running_tape = outer; });
}

void taped_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (running_tape == nullptr) return op.redispatchBoxed(below, stack);

  const size_t first = stack->size() - op.schema().arguments().size();
  const std::vector<at::Tensor> results = taped(op.schema().name(), [&] {
    op.redispatchBoxed(below, stack);
    std::vector<at::Tensor> returned;
    for (size_t i = first; i < stack->size(); ++i) returned.push_back((*stack)[i].toTensor());
    return returned;
  });
  stack->resize(first);
  stack->insert(stack->end(), results.begin(), results.end());
}

// BackendSelect is the one dispatch key that lies below autograd, is on for every call, and these operators leave free.
torch::Library tape_aten_operators() {
  auto library = MAKE_TORCH_LIBRARY_IMPL(aten, BackendSelect);
  for (const char* name :
       {"mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu"}) {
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

std::vector<at::Tensor> taped(std::string_view name, c10::function_ref<std::vector<at::Tensor>()> compute) {
  Tape* const tape = running_tape;
  if (tape == nullptr) return compute();
  const auto only_the_outermost = with_tape(nullptr);

  if (tape->recording_) {
    std::vector<at::Tensor> results = compute();
    // Copies, since results may be changed in place, and `matmul` and LSTM cells hide that from the version counter.
    std::vector<at::Tensor>& kept = tape->entries_.emplace_back(Tape::Entry{name}).results;
    for (const at::Tensor& result : results) kept.push_back(result.defined() ? result.clone() : result);
    return results;
  }
  if (tape->entries_.empty() || tape->entries_.front().name != name) {
    tape->entries_.clear();
    return compute();
  }
  Tape::Entry entry = std::move(tape->entries_.front());
  tape->entries_.pop_front();
  return std::move(entry.results);
}

}  // namespace braid::ops::detail
