// `swiglu`, `geglu` and `gelu_tanh`.

#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

template <Gate Activation>
at::Tensor gated_op(const at::Tensor& gate_up) {
  constexpr bool kIsSwiglu = Activation == Gate::Silu;
  expect_layout(kIsSwiglu ? "swiglu's input" : "geglu's input", gate_up,
                gate_up.dim() >= 1 && gate_up.size(-1) % 2 == 0, "[..., 2 * width]");
  const Kernels* kernels = kernels_for(gate_up);
  if (kernels == nullptr) return plain::gated(Activation, gate_up);
  Recording recording(kIsSwiglu ? "SwigluBackward" : "GegluBackward", gate_up);
  if (recording.records() && kernels->prefers_recomputing()) {
    recording.output_recipe = recipe_from(gate_up, std::bind_front(&Kernels::gated, kernels, Activation));
  }
  const auto backward = [kernels](Backward& node, const at::Tensor& grad) {
    return Gradients{kernels->gated_backward(Activation, grad, node.saved(0))};
  };
  return recording.finish(kernels->gated(Activation, gate_up), {gate_up}, backward);
}

at::Tensor gelu_tanh_op(const at::Tensor& input) {
  const Kernels* kernels = kernels_for(input);
  if (kernels == nullptr || input.dim() == 0) return at::gelu(input, "tanh");
  Recording recording("GeluTanhBackward", input);
  return recording.finish(kernels->gelu_tanh(input), {input}, [kernels](Backward& node, const at::Tensor& grad) {
    return Gradients{kernels->gelu_tanh_backward(grad, node.saved(0))};
  });
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("swiglu(Tensor gate_up) -> Tensor", gated_op<Gate::Silu>);
  library.def("geglu(Tensor gate_up) -> Tensor", gated_op<Gate::GeluTanh>);
  library.def("gelu_tanh(Tensor input) -> Tensor", gelu_tanh_op);
}

}  // namespace
}  // namespace detail

at::Tensor swiglu(const at::Tensor& gate_up) {
  return detail::dispatch<detail::gated_op<Gate::Silu>>("braid::swiglu", gate_up);
}

at::Tensor geglu(const at::Tensor& gate_up) {
  return detail::dispatch<detail::gated_op<Gate::GeluTanh>>("braid::geglu", gate_up);
}

at::Tensor gelu_tanh(const at::Tensor& input) {
  return detail::dispatch<detail::gelu_tanh_op>("braid::gelu_tanh", input);
}

}  // namespace braid::ops
