// A model of stock modules on pipeline, data and tensor axes at once, checked against the same model in one process.
//
//   braid launch -n 8 -- example_three_axes

#include <braid/braid.h>

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

struct BlockImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + down(torch::gelu(up(norm(x)))); }

  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({16})));
  nn::Linear up = register_module("up", nn::Linear(16, 64));
  braid::Hooked<nn::Linear> down = register_module("down", braid::Hooked<nn::Linear>(64, 16));
};
TORCH_MODULE(Block);

braid::Layers make_model() {
  braid::Layers layers;
  for (int i = 0; i < 4; ++i)
    layers.push_back(braid::Layer::deferred(fmt::format("blocks.{}", i), [] { return Block(); }));
  return layers;
}

void train() {
  const braid::Group world = braid::init();
  const braid::Mesh mesh(world, {{"pp", 2}, {"dp", 2}, {"tp", 2}});
  const auto loss = [](const braid::Tensors& outputs, const braid::Tensors& targets) {
    return torch::mse_loss(outputs[0], targets[0]);
  };

  torch::manual_seed(0);  // Decides the first weights, and the data below.
  const braid::Layers layers = make_model();
  braid::parallelize(layers, mesh["tp"], {{"blocks.*.up", braid::Colwise()}, {"blocks.*.down", braid::Rowwise()}});
  braid::Pipeline pipeline(braid::split(layers, {"blocks.2"}), "1F1B", /*microbatches=*/4, mesh["pp"], loss);
  braid::fully_shard(pipeline.layers(), mesh["dp"]);
  braid::AdamW optimizer(pipeline.parameters(), {.lr = 0.003});

  for (int step = 1; step <= 61; ++step) {
    braid::note_step(step);
    const torch::Tensor all = torch::randn({32, 16});
    const torch::Tensor own = all.chunk(2)[mesh["dp"].rank()];
    const braid::StepResult result = pipeline.step({{own}, {own.sin()}});

    if (step == 1) {
      const braid::Layers plain = make_model();
      loss(braid::forward(plain, {all}), {all.sin()}).backward();
      const auto worst = braid::compare_gradients(pipeline.parameters(), braid::parameters(plain), world).front();
      if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
      if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
    }
    braid::clip_gradient_norm(pipeline.parameters(), 1.0, world);
    optimizer.step();
    optimizer.zero_grad();
    mesh["dp"].all_reduce(result.loss, braid::Reduce::Mean).wait();  // It was that of this rank's samples.
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, result.loss.item<double>());
  }
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    return braid::report_failure(error);
  }
}
