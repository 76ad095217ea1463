// Trains the module that export.py has written: under DDP, under FSDP or as a pipeline. Python can load the result.
//
//   braid launch -n 2 -- example_torchscript_train ddp|fsdp|pipeline model.pt trained.pt

#include <braid/braid.h>

#include <torch/script.h>
#include <torch/torch.h>

namespace {

/// Runs forward and backward on a batch, and returns the loss.
using Step = std::function<torch::Tensor(const torch::Tensor& pictures, const torch::Tensor& labels)>;

torch::Tensor loss_of(const braid::Tensors& logits, const braid::Tensors& labels) {
  return torch::nn::functional::cross_entropy(logits[0], labels[0]);
}

torch::Tensor backward(const torch::Tensor& loss) {
  loss.backward();
  return loss;
}

// Learns to tell noisy horizontal stripes from vertical ones.
void train(const braid::Parameters& parameters, const braid::Group& world, const Step& step) {
  torch::optim::Adam optimizer(braid::local_tensors(parameters), 0.01);
  const torch::Tensor stripes = torch::arange(12).remainder(2).expand({1, 12, 12});
  for (int i = 1; i <= 30; ++i) {
    const torch::Tensor labels = torch::randint(2, {16}, torch::kLong);
    const torch::Tensor pictures = torch::stack({stripes, stripes.mT()}).index_select(0, labels);
    optimizer.zero_grad();
    const torch::Tensor loss = step(pictures + torch::randn(pictures.sizes()), labels);
    optimizer.step();
    if (world.rank() == 0 && i % 10 == 0) fmt::print("step {}: loss {:.4f}\n", i, loss.item<double>());
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string layout = argc == 4 ? argv[1] : "";
  if (layout != "ddp" && layout != "fsdp" && layout != "pipeline") {
    fmt::print(stderr, "usage: example_torchscript_train ddp|fsdp|pipeline MODEL.pt TRAINED.pt\n");
    return 2;
  }
  const braid::Group world = braid::init();
  const torch::jit::Module module = torch::jit::load(argv[2]);
  // The stages of a pipeline share one batch, and replicas draw their own.
  torch::manual_seed(layout == "pipeline" ? 0 : world.rank());

  if (layout == "ddp") {
    braid::DataParallel model(module, world);
    train(model.parameters(), world,
          [&](const auto& x, const auto& labels) { return backward(loss_of({model({x}).toTensor()}, {labels})); });
  } else if (layout == "fsdp") {
    const braid::Layers layers = braid::script_layers(module);
    train(braid::fully_shard(layers, world).parameters(), world,
          [&](const auto& x, const auto& labels) { return backward(loss_of(braid::forward(layers, {x}), {labels})); });
  } else {
    braid::Pipeline pipeline(braid::balance(braid::script_layers(module), world.size()), "1F1B", 2, world, loss_of);
    train(pipeline.parameters(), world,
          [&](const auto& x, const auto& labels) { return pipeline.step({.inputs = {x}, .targets = {labels}}).loss; });
  }

  const torch::jit::Module trained = torch::jit::load(argv[2]);
  braid::gather_model(module, trained, world, 0);
  if (world.rank() == 0) trained.save(argv[3]);
}
