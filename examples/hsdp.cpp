// HSDP on a model and a loop of your own, with gradient accumulation, and checkpoints that any layout can resume.
//
//   braid launch -n 4 -- example_hsdp [CHECKPOINT_FOLDER]

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/init.h>
#include <braid/comm/mesh.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/launch/launch.h>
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

void train(const char* folder) {
  const braid::Group world = braid::init();
  const int shards = world.size() % 2 == 0 ? 2 : 1;
  const braid::Mesh mesh(world, {{"replicate", world.size() / shards}, {"shard", shards}});

  // Deferred layers are built and sharded one at a time, so no rank ever holds the whole model.
  braid::Layers layers;
  for (int i = 0; i < 4; ++i)
    layers.push_back(braid::Layer::deferred(fmt::format("blocks.{}", i), [] { return Block(); }));
  const auto model = braid::fully_shard(layers, {mesh["replicate"], mesh["shard"]});
  torch::optim::AdamW optimizer(braid::local_tensors(model.parameters()), 0.003);

  int64_t step = 0;
  const braid::State state = braid::State().add(layers).add(optimizer, model.parameters()).add("step", step);
  std::optional<braid::Checkpoints> checkpoints;
  if (folder != nullptr) checkpoints.emplace(folder, world).resume(state);

  constexpr int kMicrobatches = 4;
  torch::manual_seed((step * world.size()) + world.rank());
  for (const int64_t end = step + 60; step < end;) {
    torch::Tensor loss;
    for (int i = 1; i <= kMicrobatches; ++i) {
      model.set_requires_all_reduce(i == kMicrobatches);  // Until the last, only the shards of one replica talk.
      const torch::Tensor x = torch::randn({8, 16});
      loss = torch::mse_loss(braid::forward(layers, {x})[0], x.sin());
      (loss / kMicrobatches).backward();
    }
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
