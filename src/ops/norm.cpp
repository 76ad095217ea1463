// `rms_norm` and `layer_norm`.

#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {

at::Tensor Norm::gain(const at::Tensor& weight) const {
  return weight_offset == 0 ? weight : widen(weight) + weight_offset;
}

namespace {

at::Tensor normalise(const Kernels* kernels, Norm kind, const at::Tensor& input, const at::Tensor& weight,
                     const at::Tensor& bias) {
  Recording recording(kind.centred ? "LayerNormBackward" : "RmsNormBackward", {input, weight, bias});
  if (!kind.centred && recording.records() && kernels->prefers_recomputing()) {
    // With a copy of the weight, which a sharded layer may have given up by then.
    recording.output_recipe = recipe_from(input, [kernels, kind, copy = weight.clone()](const at::Tensor& saved) {
      return kernels->norm(kind, saved, copy, {}).output;
    });
  }
  const auto backward = [kernels, kind](Backward& node, const at::Tensor& grad) {
    // The parameters get their gradients even if a split backward does not ask yet. Computing them costs less than
    // keeping the input and the gradient until it does.
    const auto grads = kernels->norm_backward(
        kind, grad, node.saved(0), node.needs(0) ? node.saved(1) : at::Tensor(), {node.saved(2), node.saved(3)},
        {node.needs(0), node.should_compute_output(1), node.should_compute_output(2)});
    return Gradients(grads.begin(), grads.end());
  };
  const auto [output, state] = kernels->norm(kind, input, weight, bias);
  return recording.finish(output, {input, weight, state[0], state[1]}, backward);
}

at::Tensor rms_norm_op(const at::Tensor& input, const at::Tensor& weight, double eps, double weight_offset) {
  expect_layout("rms_norm's input", input, input.dim() >= 1, "[..., dim]");
  expect_shape("rms_norm's weight", weight, input.size(-1));
  const Kernels* kernels = kernels_for({input, weight});
  const Norm kind{.centred = false, .eps = eps, .weight_offset = weight_offset};
  return kernels == nullptr ? plain::rms_norm(kind, input, weight) : normalise(kernels, kind, input, weight, {});
}

at::Tensor layer_norm_op(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& optional_bias,
                         double eps) {
  const auto bias = optional_bias.value_or(at::Tensor());
  expect_layout("layer_norm's input", input, input.dim() >= 1, "[..., dim]");
  expect_layout("layer_norm's weight", weight, weight.defined(), "[dim]");
  expect_shape("layer_norm's weight", weight, input.size(-1));
  expect_shape("layer_norm's bias", bias, input.size(-1));
  const Kernels* kernels = kernels_for({input, weight, bias});
  if (kernels == nullptr) return at::layer_norm(input, weight.sizes(), weight, optional_bias, eps);
  return normalise(kernels, {.centred = true, .eps = eps}, input, weight, bias);
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("rms_norm(Tensor input, Tensor weight, float eps, float weight_offset) -> Tensor", rms_norm_op);
  library.def("layer_norm(Tensor input, Tensor weight, Tensor? bias, float eps) -> Tensor", layer_norm_op);
}

}  // namespace
}  // namespace detail

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps, double weight_offset) {
  return detail::dispatch<detail::rms_norm_op>("braid::rms_norm", input, weight, eps, weight_offset);
}

at::Tensor layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, double eps) {
  return detail::dispatch<detail::layer_norm_op>("braid::layer_norm", input, weight, detail::if_defined(bias), eps);
}

}  // namespace braid::ops
