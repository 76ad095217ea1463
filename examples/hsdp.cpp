// HSDP on a model and a loop of your own, with gradient accumulation, and checkpoints that any layout can resume.
//
//   braid launch -n 4 -- example_hsdp [CHECKPOINT_FOLDER]

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/init.h>
#include <braid/comm/mesh.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/launch/launch.h>
#include <braid/nn/gather.h>
#include <braid/nn/verify.h>
#include <braid/optim/clip.h>

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

struct BlockImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + down(up(x).relu()); }

  nn::Linear up = register_module("up", nn::Linear(16, 64));
  nn::Linear down = register_module("down", nn::Linear(64, 16));
};
TORCH_MODULE(Block);

// Deferred layers are built and sharded one at a time, so no rank ever holds the whole model.
braid::Layers make_model() {
  braid::Layers layers;
  for (int i = 0; i < 4; ++i)
    layers.push_back(braid::Layer::deferred(fmt::format("blocks.{}", i), [] { return Block(); }));
  return layers;
}

// Compares the gradients with those of one process that runs all ranks' samples at once.
void check_gradients(const braid::Layers& layers, const torch::Tensor& own, const braid::Group& world) {
  const braid::Layers plain = make_model();
  braid::gather_model(layers, plain, world);
  const torch::Tensor all = own.repeat({world.size(), 1});
  world.all_gather(all, own).wait();
  torch::mse_loss(braid::forward(plain, {all})[0], all.sin()).backward();
  const braid::GradientError worst =
      braid::compare_gradients(braid::parameters(layers), braid::parameters(plain), world).front();
  if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
  if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
}

void train(const char* folder) {
  const braid::Group world = braid::init();
  const int shards = world.size() % 2 == 0 ? 2 : 1;
  const braid::Mesh mesh(world, {{"replicate", world.size() / shards}, {"shard", shards}});

  const braid::Layers layers = make_model();
  const auto model = braid::fully_shard(layers, {mesh["replicate"], mesh["shard"]});
  torch::optim::AdamW optimizer(braid::local_tensors(model.parameters()), 0.003);

  int64_t step = 0;
  const braid::State state = braid::State().add(layers).add(optimizer, model.parameters()).add("step", step);
  std::optional<braid::Checkpoints> checkpoints;
  if (folder != nullptr) checkpoints.emplace(folder, world).resume(state);

  constexpr int kMicrobatches = 4;
  torch::manual_seed((step * world.size()) + world.rank());
  for (const int64_t end = step + 60; step < end;) {
    const torch::Tensor samples = torch::randn({8 * kMicrobatches, 16});
    torch::Tensor loss;
    for (int i = 1; i <= kMicrobatches; ++i) {
      model.set_requires_all_reduce(i == kMicrobatches);  // Until the last, only the shards of one replica talk.
      const torch::Tensor x = samples.chunk(kMicrobatches)[i - 1];
      loss = torch::mse_loss(braid::forward(layers, {x})[0], x.sin());
      (loss / kMicrobatches).backward();
    }
    if (step + 1 == end) check_gradients(layers, samples, world);
    braid::clip_gradient_norm(model.parameters(), 1.0, world);
    optimizer.step();
    optimizer.zero_grad();
    if (++step % 20 == 0 && checkpoints) checkpoints->save(state, step);
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, loss.item<double>());
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? argv[1] : nullptr);
  } catch (const std::exception& error) {
    return braid::report_failure(error);  // The launcher prints the first cause, once.
  }
}
