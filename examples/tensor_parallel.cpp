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

}  // namespace

int main() {
  const braid::Group world = braid::init();
  const braid::Layer model("", Net());
  braid::parallelize(model, world, {{"up", braid::Colwise()}, {"down", braid::Rowwise()}});
  torch::optim::Adam optimizer(braid::local_tensors(model.parameters()), 0.01);

  Net plain;
  torch::manual_seed(0);  // Every rank takes the same inputs.
  for (int step = 1; step <= 60; ++step) {
    const torch::Tensor x = torch::randn({32, 16});
    optimizer.zero_grad();
    const torch::Tensor loss = torch::mse_loss(model({x})[0], x.sin());
    loss.backward();

    if (step % 20 == 1) {
      braid::copy_to_reference(model.parameters(), braid::parameters(*plain), world);
      plain->zero_grad();
      torch::mse_loss(plain(x), x.sin()).backward();
      const braid::GradientError worst =
          braid::compare_gradients(model.parameters(), braid::parameters(*plain), world)[0];
      if (world.rank() == 0) {
        fmt::print("step {}: loss {:.4f}; the worst gradient, of {}, is off by {:.0e}\n", step, loss.item<double>(),
                   worst.name, worst.relative);
      }
      if (worst.relative > 1e-5) return 1;
    }
    optimizer.step();
  }
}
