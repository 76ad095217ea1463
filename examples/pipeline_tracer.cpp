// A pipeline from an unmodified module. The tracer finds what crosses the cut, the skip connection included.
//
//   braid launch -n 2 -- example_pipeline_tracer

#include <braid/comm/init.h>
#include <braid/nn/gather.h>
#include <braid/nn/verify.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

struct NetImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const torch::Tensor skip = encode(x).relu();
    return decode(torch::cat({middle(skip).relu(), skip}, 1));
  }

  nn::Linear encode = register_module("encode", nn::Linear(16, 64));
  nn::Linear middle = register_module("middle", nn::Linear(64, 64));
  nn::Linear decode = register_module("decode", nn::Linear(128, 16));
};
TORCH_MODULE(Net);

// Compares the gradients with those of the whole model in one process. Each rank's `net` has only its own stage's
// weights.
void check_gradients(const Net& net, const braid::Pipeline& pipeline, const torch::Tensor& x,
                     const braid::Group& world) {
  Net plain;
  braid::gather_model(net, plain, world);
  torch::mse_loss(plain(x), x.sin()).backward();
  const braid::GradientError worst =
      braid::compare_gradients(pipeline.parameters(), braid::parameters(*plain), world).front();
  if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
  if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
}

}  // namespace

int main() {
  const braid::Group world = braid::init();
  torch::manual_seed(0);  // Every rank builds the same model, and draws the same data.
  const Net net;
  const auto loss = [](const braid::Tensors& outputs, const braid::Tensors& targets) {
    return torch::mse_loss(outputs[0], targets[0]);
  };
  braid::Pipeline pipeline(braid::trace(net, {torch::empty({8, 16})}, {"decode"}), "1F1B", /*microbatches=*/4, world,
                           loss);
  torch::optim::Adam optimizer(braid::local_tensors(pipeline.parameters()), 0.01);

  for (int step = 1; step <= 60; ++step) {
    const torch::Tensor x = torch::randn({32 + step % 3, 16});  // A new shape is traced anew.
    optimizer.zero_grad();
    const braid::StepResult result = pipeline.step({{x}, {x.sin()}});
    if (step == 60) check_gradients(net, pipeline, x, world);
    optimizer.step();
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, result.loss.item<double>());
  }
}
