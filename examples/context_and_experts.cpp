// A transformer with attention and experts of its own, under context and expert parallelism, checked against the same
// model in one process. The modules are written as for one process: only `train` knows of ranks.
//
//   braid launch -n 4 -- example_context_and_experts

#include <braid/braid.h>

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 20;
constexpr int64_t kLength = 30;
constexpr int64_t kDim = 32;
constexpr int64_t kHeads = 4;
constexpr int64_t kExperts = 6;
constexpr int64_t kActive = 2;

struct EmbedImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return tokens(x) + positions(torch::arange(x.size(1))); }

  nn::Embedding tokens = register_module("tokens", nn::Embedding(kVocabulary, kDim));
  nn::Embedding positions = register_module("positions", nn::Embedding(kLength, kDim));
};
TORCH_MODULE(Embed);

/// The part of attention between its projections. Each tensor is [batch, heads, seq, head_dim].
struct CoreImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& query, const torch::Tensor& key, const torch::Tensor& value) const {
    return torch::scaled_dot_product_attention(query, key, value, {}, /*dropout_p=*/0, is_causal);
  }

  bool is_causal = true;
};
TORCH_MODULE(Core);

/// The experts' weights are stacked, and the rows arrive sorted by expert.
struct MlpsImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& rows, const torch::Tensor& counts) const {
    return braid::ops::grouped_linear(torch::gelu(braid::ops::grouped_linear(rows, up, counts)), down, counts);
  }

  torch::Tensor up = register_parameter("up", 0.1 * torch::randn({kExperts, 2 * kDim, kDim}));
  torch::Tensor down = register_parameter("down", 0.1 * torch::randn({kExperts, kDim, 2 * kDim}));
};
TORCH_MODULE(Mlps);

struct BlockImpl : nn::Module {
  torch::Tensor forward(torch::Tensor x) {
    const auto heads = qkv(attention_norm(x)).unflatten(2, {3, kHeads, kDim / kHeads}).transpose(1, 3).unbind(2);
    x = x + out(core(heads[0], heads[1], heads[2]).transpose(1, 2).flatten(2));

    const torch::Tensor tokens = mlp_norm(x).flatten(0, 1);
    const auto [weights, choices] = router(tokens).softmax(1).topk(kActive);
    const auto [rows, counts, places] = braid::ops::sort_by_expert(tokens, choices, kExperts);
    return x + braid::ops::combine_experts(experts(rows, counts), places, weights).view_as(x);
  }

  nn::LayerNorm attention_norm = register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({kDim})));
  nn::Linear qkv = register_module("qkv", nn::Linear(kDim, 3 * kDim));
  braid::Hooked<Core> core = register_module("core", braid::Hooked<Core>());
  nn::Linear out = register_module("out", nn::Linear(kDim, kDim));
  nn::LayerNorm mlp_norm = register_module("mlp_norm", nn::LayerNorm(nn::LayerNormOptions({kDim})));
  nn::Linear router = register_module("router", nn::Linear(kDim, kExperts));
  braid::Hooked<Mlps> experts = register_module("experts", braid::Hooked<Mlps>());
};
TORCH_MODULE(Block);

braid::Layers make_model() {
  return {braid::Layer::deferred("embed", [] { return Embed(); }),
          braid::Layer::deferred("blocks.0", [] { return Block(); }),
          braid::Layer::deferred("blocks.1", [] { return Block(); }),
          braid::Layer::deferred("head", [] { return nn::Linear(kDim, kVocabulary); })};
}

void train() {
  const braid::Group world = braid::init();
  const braid::Mesh mesh(world, {{"dp", 2}, {"cp", 2}});

  torch::manual_seed(0);  // Decides the first weights, and the data below.
  const braid::Layers layers = make_model();
  braid::parallelize(layers, mesh["cp"],
                     {{"embed", braid::ShardSequenceOutput()}, {"blocks.*.core", braid::ContextParallel{.dim = 2}}});
  braid::parallelize(layers, world, {{"blocks.*.experts", braid::ExpertParallel()}});  // The ranks keep 2, 2, 1 and 1.
  braid::fully_shard(layers, world, {.reduce = braid::Reduce::Sum});
  braid::AdamW optimizer(braid::parameters(layers), {.lr = 0.01});

  for (int step = 1; step <= 61; ++step) {
    braid::note_step(step);
    // The task is to repeat a sequence's first token at every position, which only attention can do.
    const torch::Tensor tokens = torch::randint(kVocabulary, {16, kLength}, torch::kLong);
    const torch::Tensor targets = tokens.narrow(1, 0, 1).expand_as(tokens);
    const auto own = [&](const torch::Tensor& all) { return all.chunk(2)[mesh["dp"].rank()]; };

    // Both ranks of "cp" pass whole sequences. Each gets the logits of its shard, and computes its term of the mean.
    const torch::Tensor logits = braid::forward(layers, {own(tokens)})[0];
    const torch::Tensor loss =
        braid::ops::cross_entropy(logits, braid::shard_sequence(own(targets), mesh["cp"])) / targets.numel();
    loss.backward();

    if (step == 1) {
      const braid::Layers plain = make_model();
      torch::cross_entropy_loss(braid::forward(plain, {tokens})[0].transpose(1, 2), targets).backward();
      const auto worst = braid::compare_gradients(braid::parameters(layers), braid::parameters(plain), world).front();
      if (worst.relative > 1e-5) throw braid::Error("the gradient of '{}' is off by {}", worst.name, worst.relative);
      if (world.rank() == 0) fmt::print("the gradients agree with one process's within {:.0e}\n", worst.relative);
    }
    braid::clip_gradient_norm(braid::parameters(layers), 1.0, world);
    optimizer.step();
    optimizer.zero_grad();
    const torch::Tensor mean = loss.detach();
    world.all_reduce(mean).wait();
    if (step % 20 == 1 && world.rank() == 0) fmt::print("step {}: loss {:.4f}\n", step, mean.item<double>());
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
