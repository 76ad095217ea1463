#include "tests/c_api/binding.h"

#include <torch/torch.h>

#include <deque>

namespace {

const torch::Tensor& held(const braid_tensor* tensor) { return *reinterpret_cast<const torch::Tensor*>(tensor); }

braid_tensor* hold(torch::Tensor tensor) {
  static std::deque<torch::Tensor> tensors;
  return reinterpret_cast<braid_tensor*>(&tensors.emplace_back(std::move(tensor)));
}

}  // namespace

braid_tensor* binding_random(int seed, int64_t rows, int64_t columns, int requires_grad) {
  torch::manual_seed(seed);
  return hold((columns == 0 ? torch::randn({rows}) : torch::randn({rows, columns})).requires_grad_(requires_grad != 0));
}

braid_tensor* binding_rows(const braid_tensor* tensor, int64_t first, int64_t count) {
  return hold(held(tensor).narrow(0, first, count));
}

braid_tensor* binding_gradient(const braid_tensor* tensor) { return hold(held(tensor).grad()); }

void binding_zero_gradient(const braid_tensor* tensor) { held(tensor).mutable_grad().reset(); }

void binding_step(braid_tensor* const* parameters, const braid_tensor* buffer, const braid_tensor* inputs,
                  double scale) {
  held(buffer).add_(held(inputs).mean(0));
  const torch::Tensor hidden = torch::linear(held(inputs), held(parameters[0]), held(parameters[1])).tanh();
  (torch::linear(hidden, held(parameters[2])).square().mean() * scale).backward();
}

double binding_difference(const braid_tensor* first, const braid_tensor* second) {
  return (held(first) - held(second)).abs().max().item<double>();
}
