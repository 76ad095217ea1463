#include "tensor_parallel/region.h"

#include "autograd/forward_context.h"
#include "nn/layer_state.h"
#include "nn/partial_sums.h"
#include "tensor_parallel/collectives.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <span>

namespace braid::detail {

void Region::enclose(Layer& layer, const LayerEdge& edge) {
  for (const Parameter& parameter : layer.parameters()) {
    if (std::ranges::find(parameters_, parameter) == parameters_.end()) parameters_.push_back(parameter);
  }
  if (edge.last || edge.adds_loss) listen(layer, shared_from_this());
  layer.wrap([self = shared_from_this(), edge](Layer::Forward inner) {
    return [self, edge, inner = std::move(inner), checked = std::make_shared<bool>(false)](Tensors tensors) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (edge.enters(i, tensors.size()))
          tensors[i] = redistribute_gradient(tensors[i], kPartial, kReplicated, self->group_);
      }
      const auto step_out = c10::make_scope_exit(
          [outer = std::exchange(forward_modes().tensor_parallel, true)] { forward_modes().tensor_parallel = outer; });
      tensors = inner(std::move(tensors));
      self->leave(tensors, edge, /*check=*/!*checked);
      *checked |= at::GradMode::is_enabled();
      return tensors;
    };
  });
}

// A gradient that is made partial twice is the same as if it were made partial once.
void Region::enclose_added_losses(const Layers& layers) const {
  for (Layer layer : std::span(layers).first(layers.size() - 1)) {
    if (!layer.adds_loss()) continue;
    layer.wrap([group = group_](Layer::Forward inner) {
      return [group, inner = std::move(inner)](Tensors tensors) {
        tensors = inner(std::move(tensors));
        if (!tensors.empty()) tensors.back() = redistribute_gradient(tensors.back(), kReplicated, kPartial, group);
        return tensors;
      };
    });
  }
}

void Region::leave(Tensors& outputs, const LayerEdge& edge, bool check) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    at::Tensor& output = outputs[i];
    if (!edge.leaves(i, outputs.size()) || !output.defined() || !output.requires_grad()) continue;
    const bool replicated = i > 0 || !edge.last || !edge.sharded_output;
    if (replicated && check) check_replicated(output, i);
    output = redistribute_gradient(output, kReplicated, replicated ? kPartial : kReplicated, group_);
    output.register_hook([self = shared_from_this()](const at::Tensor& /*gradient*/) { self->backward_enters(); });
  }
}

// An output that is not what the plan says would give wrong gradients, and no other sign.
void Region::check_replicated(const at::Tensor& output, size_t index) const {
  const at::Tensor values = output.detach().flatten().to(at::kDouble);
  const at::Tensor digest = at::stack({values.dot(at::arange(values.numel(), values.options()).cos()), values.norm()});
  const at::Tensor digests = at::empty({group_.size(), 2}, digest.options());
  group_.all_gather(digests, digest).wait();
  constexpr double kRounding = 1e-2;
  if (!((digests - digests[0]).abs().max() > kRounding * digests.select(1, 1).max()).item<bool>()) return;
  throw UsageError(
      "output {} of the model differs between the ranks of '{}'. Give them the same inputs and the same dropout, and "
      "end the plan with a style that gathers or sums, or with LossParallel",
      index, group_.name());
}

void Region::backward_enters() {
  if (scheduled_) return;
  if (end_.abandoned()) summing_ = false;
  end_.request();
  if (!std::exchange(summing_, true)) begin_partial_sums(parameters_);
}

// Behind the callbacks that are waiting, among which are those of data parallelism.
void Region::backward_ends() {
  summing_ = false;
  queue_backward_callback([self = shared_from_this()] { finish_partial_sums(self->parameters_); });
}

}  // namespace braid::detail
