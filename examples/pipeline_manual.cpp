// A pipeline from a list of layers. Each rank builds only those that it runs.
//
//   braid launch -n 2 -- example_pipeline_manual

#include <braid/comm/init.h>
#include <braid/pipeline/pipeline.h>

#include <torch/torch.h>

int main() {
  const braid::Group world = braid::init();
  braid::Layers layers;
  for (int i = 0; i < 8; ++i) {
    layers.push_back(braid::Layer::deferred(fmt::format("layers.{}", i), [] {
      torch::nn::Linear linear(16, 16);
      return braid::Layer::Body(linear.ptr(), [linear](const braid::Tensors& x) mutable {
        return braid::Tensors{x[0] + linear(x[0]).tanh()};
      });
    }));
  }

  const auto loss = [](const braid::Tensors& outputs, const braid::Tensors& targets) {
    return torch::mse_loss(outputs[0], targets[0]);
  };
  // This schedule gives each rank two stages.
  braid::Pipeline pipeline(braid::balance(layers, 2 * world.size()), "ZBVZeroBubble", /*microbatches=*/8, world, loss);
  torch::optim::Adam optimizer(braid::local_tensors(pipeline.parameters()), 0.01);

  torch::manual_seed(0);  // The first stage takes the inputs and the last the targets, so the ranks draw alike.
  for (int step = 1; step <= 60; ++step) {
    const torch::Tensor x = torch::randn({32, 16});
    optimizer.zero_grad();
    const braid::StepResult result = pipeline.step({{x}, {x.sin()}});
    optimizer.step();
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, result.loss.item<double>());
  }
}
