// DDP on a convolutional net with batch norm. Only the four marked lines differ from a one-process program; the buffer
// hook and the check of the gradients are optional.
//
//   braid launch -n 2 -- example_ddp

#include <braid/braid.h>  // 1

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

struct NetImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return classify(norm(conv(x)).relu().mean({2, 3})); }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(1, 8, 3));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(8));
  nn::Linear classify = register_module("classify", nn::Linear(8, 2));
};
TORCH_MODULE(Net);

// Noisy pictures of horizontal or vertical stripes.
struct Stripes : torch::data::Dataset<Stripes> {
  torch::data::Example<> get(size_t index) override {
    const auto vertical = static_cast<int64_t>(index % 2);
    const torch::Tensor stripes = torch::arange(12).remainder(2).expand({1, 12, 12}).transpose(1, 2 - vertical);
    return {stripes + torch::randn({1, 12, 12}), torch::tensor(vertical)};
  }
  std::optional<size_t> size() const override { return 512; }
};

// Compares the gradients with those of one process that runs each rank's batch in turn.
void check_gradients(const Net& net, const torch::data::Example<>& batch, const braid::Group& world) {
  Net plain;
  braid::gather_model(net, plain, world);
  for (int rank = 0; rank < world.size(); ++rank) {
    const braid::Tensors theirs = {batch.data.clone(), batch.target.clone()};
    world.broadcast(theirs, rank).wait();
    (nn::functional::cross_entropy(plain(theirs[0]), theirs[1]) / world.size()).backward();
  }
  const braid::GradientError worst =
      braid::compare_gradients(braid::parameters(*net), braid::parameters(*plain), world).front();
  if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
  if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
}

}  // namespace

int main() {
  const braid::Group world = braid::init();  // 2
  torch::manual_seed(0);
  Net net;
  braid::DataParallel model(net, world);  // 3
  const auto loader = torch::data::make_data_loader(Stripes().map(torch::data::transforms::Stack<>()),
                                                    braid::DistributedSampler(512, world), 16);  // 4

  // Averages the running statistics while backward runs, in place of taking rank 0's.
  model.add_buffer_hook([&world](const braid::NamedTensors& buffers) {
    return std::vector{
        world.all_reduce({buffers.at("norm.running_mean"), buffers.at("norm.running_var")}, braid::Reduce::Mean)};
  });

  torch::optim::Adam optimizer(model->parameters(), 0.01);
  for (int epoch = 1; epoch <= 8; ++epoch) {
    torch::Tensor loss;
    for (const auto& batch : *loader) {
      optimizer.zero_grad();
      loss = nn::functional::cross_entropy(model(batch.data), batch.target);
      loss.backward();
      if (optimizer.state().empty()) check_gradients(net, batch, world);
      optimizer.step();
    }
    if (world.rank() == 0) fmt::print("epoch {}: loss {:.4f}\n", epoch, loss.item<double>());
  }
}
