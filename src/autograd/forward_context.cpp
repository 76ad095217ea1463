#include "autograd/forward_context.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <optional>
#include <unordered_set>

namespace braid::detail {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

// Each of these two returns what was there before.
at::Tensor exchange_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  at::Tensor before = generator.get_state();
  generator.set_state(state);
  return before;
}

at::Tensor exchange_elements(const at::Tensor& buffer, const at::Tensor& elements) {
  at::Tensor before = buffer.variable_data();
  buffer.set_data(elements);
  return before;
}

}  // namespace

ForwardModes& forward_modes() {
  thread_local ForwardModes modes;
  return modes;
}

ForwardScope::~ForwardScope() {
  if (!outermost_) return;
  forward_modes().in_forward = false;
  forward_modes().sequence_length.reset();
  forward_modes().sequence_split.reset();
  forward_modes().attended_across_ranks = false;
}

ForwardContext::ForwardContext(const Tensors& inputs, const Tensors& buffers, c10::function_ref<void()> forward)
    : modes_(forward_modes()) {
  std::unordered_set<at::Device> devices = {at::kCPU};
  for (const at::Tensor& input : inputs) {
    if (input.defined()) devices.insert(input.device());
  }
  for (const at::Device device : devices) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    generators_.emplace_back(generator, state_of(generator));
  }
  for (const at::Tensor& buffer : buffers) buffers_.emplace_back(buffer, buffer.detach().clone());

  forward();
  std::erase_if(generators_, [](const auto& noted) { return state_of(noted.first).equal(noted.second); });
  // Batch norm updates its statistics without counting a new version, so only their values can tell. Comparing values
  // on a GPU would make the host wait for it, so there every copy is kept.
  std::erase_if(buffers_, [](const auto& noted) { return noted.first.is_cpu() && noted.first.equal(noted.second); });
}

void ForwardContext::restore(c10::function_ref<void()> forward) const {
  const at::ThreadLocalStateGuard thread(thread_);
  const ForwardModes modes = std::exchange(forward_modes(), modes_);

  auto generators = generators_;
  auto buffers = buffers_;
  for (auto& [generator, state] : generators) state = exchange_state(generator, state);
  for (auto& [buffer, elements] : buffers) elements = exchange_elements(buffer, elements.clone());
  const auto put_back = c10::make_scope_exit([&] {
    forward_modes() = modes;
    for (const auto& [generator, state] : generators) exchange_state(generator, state);
    // In reverse, since two modules may list the same buffer.
    for (auto it = buffers.rbegin(); it != buffers.rend(); ++it) exchange_elements(it->first, it->second);
  });
  forward();
}

}  // namespace braid::detail
