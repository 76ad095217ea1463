// `rms_norm`, `add_rms_norm` and `layer_norm`.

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

// A norm's node has these inputs. It saves the norm's input after the update, the weight, and the kernel's state.
enum NormInput : uint8_t { NormedInput, NormWeight, NormBias, NormUpdate, NormResidual };

/// `grads` are those of the norm's output and, if the operator returns it, of the norm's input after the update.
Gradients norm_backward(const Kernels& kernels, Norm kind, double update_scale, size_t states, Backward& node,
                        const Gradients& grads) {
  const at::Tensor of_stream = grads.size() > 1 ? grads[1] : at::Tensor();
  std::array<at::Tensor, 3> found{of_stream};
  if (grads[0].defined()) {
    std::vector<at::Tensor> state;
    for (size_t i = 0; i < states; ++i) state.push_back(node.saved(2 + i));
    const bool needs_input = node.needs(NormedInput) || node.needs(NormUpdate);
    // The parameters get their gradients even if a split backward does not ask yet. Computing them costs less than
    // keeping the input and the gradient until it does.
    found = kernels.add_norm_backward(
        kind, grads[0], node.saved(0), needs_input ? node.saved(1) : at::Tensor(), state,
        {needs_input, node.should_compute_output(NormWeight), node.should_compute_output(NormBias)}, of_stream);
  }
  const at::Tensor of_update = !node.needs(NormUpdate) ? at::Tensor()
                               : update_scale == 1     ? found[0]
                                                       : found[0] * update_scale;
  return {node.needs(NormedInput) ? found[0] : at::Tensor(), found[1], found[2], of_update,
          node.needs(NormResidual) ? grads[0] : at::Tensor()};
}

/// Returns the norm's output, and with `returns_stream` also its input after the update.
std::vector<at::Tensor> normalise(const Kernels* kernels, Norm kind, const at::Tensor& input, const at::Tensor& weight,
                                  const at::Tensor& bias, const Additions& additions, bool returns_stream = false) {
  Recording recording(kind.centred ? "LayerNormBackward" : "RmsNormBackward",
                      {input, weight, bias, additions.update, additions.residual});
  const auto [forward, stream] = kernels->add_norm(kind, input, weight, bias, additions);
  if (!kind.centred && !additions.residual.defined() && recording.records() && kernels->prefers_recomputing()) {
    // With a copy of the weight, which a sharded layer may have given up by then.
    recording.output_recipe = recipe_from(stream, [kernels, kind, copy = weight.clone()](const at::Tensor& saved) {
      return kernels->add_norm(kind, saved, copy, {}, {}).first.output;
    });
  }
  std::vector<at::Tensor> outputs{forward.output};
  if (returns_stream) outputs.push_back(stream.detach());
  std::vector<at::Tensor> saved{stream, weight};
  saved.insert(saved.end(), forward.state.begin(), forward.state.end());
  return recording.finish_several(
      std::move(outputs), std::move(saved),
      std::bind_front(norm_backward, std::cref(*kernels), kind, additions.update_scale, forward.state.size()));
}

Norm checked_rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps, double weight_offset) {
  expect_layout("rms_norm's input", input, input.dim() >= 1, "[..., dim]");
  expect_shape("rms_norm's weight", weight, input.size(-1));
  return {.centred = false, .eps = eps, .weight_offset = weight_offset};
}

at::Tensor rms_norm_op(const at::Tensor& input, const at::Tensor& weight, double eps, double weight_offset,
                       const OptionalTensor& optional_residual) {
  const Norm kind = checked_rms_norm(input, weight, eps, weight_offset);
  const auto residual = optional_residual.value_or(at::Tensor());
  expect_shape("rms_norm's residual", residual, input.sizes());
  if (const Kernels* kernels = kernels_for({input, weight, residual}))
    return normalise(kernels, kind, input, weight, {}, {.residual = residual}).front();
  const at::Tensor output = plain::rms_norm(kind, input, weight);
  return residual.defined() ? residual + output : output;
}

std::tuple<at::Tensor, at::Tensor> add_rms_norm_op(const at::Tensor& stream, const OptionalTensor& optional_update,
                                                   const at::Tensor& weight, double eps, double weight_offset,
                                                   double update_scale) {
  const Norm kind = checked_rms_norm(stream, weight, eps, weight_offset);
  const auto update = optional_update.value_or(at::Tensor());
  expect_shape("add_rms_norm's update", update, stream.sizes());
  if (const Kernels* kernels = kernels_for({stream, weight, update})) {
    const auto outputs = normalise(kernels, kind, stream, weight, {}, {update, update_scale}, /*returns_stream=*/true);
    return {outputs[1], outputs[0]};
  }
  const at::Tensor sum = update.defined() ? stream.add(update, update_scale) : stream.alias();
  return {sum, plain::rms_norm(kind, sum, weight)};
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
  return normalise(kernels, {.centred = true, .eps = eps}, input, weight, bias, {}).front();
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("rms_norm(Tensor input, Tensor weight, float eps, float weight_offset, Tensor? residual) -> Tensor",
              rms_norm_op);
  library.def(
      "add_rms_norm(Tensor stream, Tensor? update, Tensor weight, float eps, float weight_offset, float update_scale) "
      "-> (Tensor, Tensor)",
      add_rms_norm_op);
  library.def("layer_norm(Tensor input, Tensor weight, Tensor? bias, float eps) -> Tensor", layer_norm_op);
}

}  // namespace
}  // namespace detail

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps, double weight_offset,
                    const at::Tensor& residual) {
  return detail::dispatch<detail::rms_norm_op>("braid::rms_norm", input, weight, eps, weight_offset,
                                               detail::if_defined(residual));
}

std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& stream, const at::Tensor& update,
                                                const at::Tensor& weight, double eps, double weight_offset,
                                                double update_scale) {
  return detail::dispatch<detail::add_rms_norm_op>("braid::add_rms_norm", stream, detail::if_defined(update), weight,
                                                   eps, weight_offset, update_scale);
}

at::Tensor layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, double eps) {
  return detail::dispatch<detail::layer_norm_op>("braid::layer_norm", input, weight, detail::if_defined(bias), eps);
}

}  // namespace braid::ops
