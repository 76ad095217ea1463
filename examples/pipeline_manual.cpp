// A pipeline from a list of layers. Each rank builds only those that it runs.
//
//   braid launch -n 2 -- example_pipeline_manual

#include <braid/comm/init.h>
#include <braid/nn/gather.h>
#include <braid/nn/verify.h>
#include <braid/pipeline/pipeline.h>

#include <torch/torch.h>

namespace {

braid::Layers make_model() {
  braid::Layers layers;
  for (int i = 0; i < 8; ++i) {
    layers.push_back(braid::Layer::deferred(fmt::format("layers.{}", i), [] {
      torch::nn::Linear linear(16, 16);
      return braid::Layer::Body(linear.ptr(), [linear](const braid::Tensors& x) mutable {
        return braid::Tensors{x[0] + linear(x[0]).tanh()};
      });
    }));
  }

  return layers;
}

torch::Tensor loss(const braid::Tensors& outputs, const braid::Tensors& targets) {
  return torch::mse_loss(outputs[0], targets[0]);
}

// Compares the gradients with those of the whole model in one process.
void check_gradients(const braid::Pipeline& pipeline, const torch::Tensor& x, const braid::Group& world) {
  const braid::Layers plain = make_model();
  braid::gather_model(pipeline.layers(), plain, world);
  loss(braid::forward(plain, {x}), {x.sin()}).backward();
  const braid::GradientError worst =
      braid::compare_gradients(pipeline.parameters(), braid::parameters(plain), world).front();
  if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
  if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
}

}  // namespace

int main() {
  const braid::Group world = braid::init();
  // This schedule gives each rank two stages.
  braid::Pipeline pipeline(braid::balance(make_model(), 2 * world.size()), "ZBVZeroBubble", /*microbatches=*/8, world,
                           loss);
  torch::optim::Adam optimizer(braid::local_tensors(pipeline.parameters()), 0.01);

  torch::manual_seed(0);  // The first stage takes the inputs and the last the targets, so the ranks draw alike.
  for (int step = 1; step <= 60; ++step) {
    const torch::Tensor x = torch::randn({32, 16});
    optimizer.zero_grad();
    const braid::StepResult result = pipeline.step({{x}, {x.sin()}});
    if (step == 60) check_gradients(pipeline, x, world);
    optimizer.step();
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, result.loss.item<double>());
  }
}
