// Tensor parallelism on a model of your own, and a check of its gradients against one process's.
//
//   braid launch -n 3 -- example_tensor_parallel

#include <braid/comm/init.h>
#include <braid/nn/verify.h>
#include <braid/tensor_parallel/parallelize.h>

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

struct NetImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return down(up(norm(x)).relu()); }

  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({16})));
  nn::Linear up = register_module("up", nn::Linear(16, 100));
  // The ranks' products are summed after this one, so it needs hooks.
  braid::Hooked<nn::Linear> down = register_module("down", braid::Hooked<nn::Linear>(100, 16));
};
TORCH_MODULE(Net);

// Compares the gradients with those of the whole model in one process.
void check_gradients(const braid::Layer& model, const torch::Tensor& x, const braid::Group& world) {
  Net plain;
  braid::copy_to_reference(model.parameters(), braid::parameters(*plain), world);
  torch::mse_loss(plain(x), x.sin()).backward();
  const braid::GradientError worst =
      braid::compare_gradients(model.parameters(), braid::parameters(*plain), world).front();
  if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
  if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
}

}  // namespace

int main() {
  const braid::Group world = braid::init();
  const braid::Layer model("", Net());
  braid::parallelize(model, world, {{"up", braid::Colwise()}, {"down", braid::Rowwise()}});
  torch::optim::Adam optimizer(braid::local_tensors(model.parameters()), 0.01);

  torch::manual_seed(0);  // Every rank takes the same inputs.
  for (int step = 1; step <= 60; ++step) {
    const torch::Tensor x = torch::randn({32, 16});
    optimizer.zero_grad();
    const torch::Tensor loss = torch::mse_loss(model({x})[0], x.sin());
    loss.backward();

    if (step == 60) check_gradients(model, x, world);
    optimizer.step();
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, loss.item<double>());
  }
}
