#include "tensor_parallel/region.h"

#include <braid/tensor_parallel/redistribute.h>

#include "nn/partial_sums.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>

namespace braid::detail {
namespace {

thread_local int region_depth = 0;

}  // namespace

bool Region::inside() { return region_depth > 0; }

void Region::enclose(const Layer& layer, bool first, bool last, bool sharded_output) {
  for (const Parameter& parameter : layer.parameters()) {
    if (std::ranges::find(parameters_, parameter) == parameters_.end()) parameters_.push_back(parameter);
  }
  if (last) layer.listen(shared_from_this());
  layer.wrap([&](Layer::Forward inner) {
    return [self = shared_from_this(), inner = std::move(inner), first, last, sharded_output](Tensors tensors) {
      for (at::Tensor& input : tensors) {
        if (first) input = redistribute_gradient(input, kPartial, kReplicated, self->group_);
      }
      ++region_depth;
      const auto step_out = c10::make_scope_exit([] { --region_depth; });
      tensors = inner(std::move(tensors));
      if (last) self->leave(tensors, sharded_output);
      return tensors;
    };
  });
}

void Region::leave(Tensors& outputs, bool sharded_output) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    at::Tensor& output = outputs[i];
    if (!output.defined() || !output.requires_grad()) continue;
    const bool replicated = i > 0 || !sharded_output;
    if (replicated && !outputs_checked_) check_replicated(output, i);
    output = redistribute_gradient(output, kReplicated, replicated ? kPartial : kReplicated, group_);
    output.register_hook([self = shared_from_this()](const at::Tensor& /*gradient*/) { self->backward_enters(); });
  }
  outputs_checked_ |= at::GradMode::is_enabled();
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
      "end "
      "the plan with a style that gathers or sums, or with LossParallel",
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
  torch::autograd::Engine::get_default_engine().queue_callback(
      [self = shared_from_this()] { finish_partial_sums(self->parameters_); });
}

}  // namespace braid::detail
