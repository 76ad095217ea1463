// A user's own modules under context parallelism, against the same modules in one process.

#include "tests/context_parallel/fixture.h"

#include <torch/torch.h>

namespace braid::test {
namespace {

constexpr int64_t kHeads = 2;
constexpr int64_t kHeadDim = 4;
constexpr int64_t kDim = kHeads * kHeadDim;

enum class Kind : uint8_t { Causal, Bidirectional, Masked, Operator, ByHand };
constexpr std::array kKinds = {Kind::Causal, Kind::Bidirectional, Kind::Masked, Kind::Operator, Kind::ByHand};

/// Attention on [batch, heads, seq, head_dim], written with no thought of shards.
struct UsersCoreImpl : torch::nn::Module {
  explicit UsersCoreImpl(Kind kind) : kind(kind), slopes(register_parameter("slopes", at::ones({kHeads, 1, 1}))) {}

  /// Returns [batch, seq, heads * head_dim].
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
    return attend(query, key, value).transpose(1, 2).flatten(2);
  }

  at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
    const at::Tensor distance = at::arange(query.size(2)).unsqueeze(1) - at::arange(key.size(2));
    const at::Tensor alibi = (-slopes * distance).masked_fill(distance < 0, -INFINITY);
    if (kind == Kind::Masked) return at::scaled_dot_product_attention(query, key, value, alibi);
    if (kind == Kind::ByHand)
      return ((query / query.norm(2, -1, true)).matmul(key.mT()) + alibi).softmax(-1).matmul(value);
    if (kind != Kind::Operator)
      return at::scaled_dot_product_attention(query, key, value, {}, 0, kind == Kind::Causal) * slopes;
    const ops::AttentionOptions options{.rope_table = rope.rows(query.size(2), at::kCPU), .window = 5};
    return ops::attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options).transpose(1, 2) *
           slopes;
  }

  Kind kind;
  at::Tensor slopes;
  ops::RopeTable rope{ops::rope_frequencies(kHeadDim, 100)};
};
TORCH_MODULE(UsersCore);

struct UsersBlock : torch::nn::Module {
  explicit UsersBlock(Kind kind) : core(register_module("core", Hooked<UsersCore>(kind))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& keys) {
    const at::Tensor placed = x + sequence_positions(x.size(1)).unsqueeze(1).sin();
    const at::Tensor all = qkv(placed).unflatten(2, {3 * kHeads, kHeadDim});
    const Tensors heads = ops::rope(all, rope.rows(x.size(1), at::kCPU)).transpose(1, 2).chunk(3, 1);
    return x + dropout(core(heads[0], heads[1], heads[2]), keys);
  }

  torch::nn::Linear qkv =
      register_module("qkv", torch::nn::Linear(torch::nn::LinearOptions(kDim, 3 * kDim).bias(false)));
  Dropout dropout = register_module("dropout", Dropout(0.25, "dropout"));
  Hooked<UsersCore> core;
  ops::RopeTable rope{ops::rope_frequencies(kHeadDim, 10)};
};

Layers users_model(Kind kind) {
  return with_values({Layer("embed", torch::nn::Embedding(67, kDim)),
                      Layer("blocks.0", std::make_shared<UsersBlock>(kind)).read(kSampleKeys),
                      Layer("blocks.1", std::make_shared<UsersBlock>(kind)).read(kSampleKeys),
                      Layer("head", torch::nn::Linear(kDim, 67))});
}

Plan users_plan() {
  return {{"embed", ShardSequenceOutput()}, {"blocks.*.core", ContextParallel{.dim = 2, .output_dim = 1}}};
}

at::Tensor users_logits(const Layers& layers, const at::Tensor& tokens) {
  return forward(layers, {tokens}, named_inputs(tokens))[0];
}

at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  return at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {}, at::Reduction::Sum);
}

TEST(ContextParallel, AUsersAttentionEqualsOneProcessWhateverItsMask) {
  for (const Kind kind : kKinds) {
    for (const auto& [ranks, length] : {std::pair(2, 16), {3, 23}, {4, 3}}) {
      SCOPED_TRACE(fmt::format("kind {}, {} ranks, {} tokens", static_cast<int>(kind), ranks, length));
      const at::Tensor tokens = some_tokens(2, length, 1);
      const at::Tensor targets = named_inputs(tokens).at(kTargets);
      const Layers reference = users_model(kind);
      const at::Tensor expected = users_logits(reference, tokens);
      summed_cross_entropy(expected, targets).backward();

      on_ranks(ranks, [&, recomputes = ranks == 3](const Group& world) {
        const Layers layers = users_model(kind);
        parallelize(layers, world, users_plan());
        if (recomputes) recompute(layers[1], Recompute::Selective);
        sum_gradients(layers, world);
        const at::Tensor logits = users_logits(layers, tokens);
        EXPECT_TRUE(close(gather_sequence(logits.detach(), world), expected.detach()));
        summed_cross_entropy(logits, shard_sequence(targets, world)).backward();
        expect_gradients(parameters(layers), parameters(reference), 2e-5);
      });
    }
  }
}

TEST(ContextParallel, AUsersAttentionRunsInAPipelineWithASplitBackward) {
  const at::Tensor tokens = some_tokens(3, 13, 1);
  const Batch batch{{tokens}, {named_inputs(tokens).at(kTargets)}, {{kSampleKeys, sample_keys(1, 0, 3)}}};
  const Layers reference = users_model(Kind::Causal);
  summed_cross_entropy(users_logits(reference, tokens), batch.targets[0]).backward();
  on_ranks(4, [&](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"cp", 2}});
    const Layers layers = users_model(Kind::Causal);
    parallelize(layers, mesh["cp"], users_plan());
    Pipeline pipeline(split(layers, {"blocks.1"}), "ZB-H1", 3, mesh["pp"],
                      [&](const Tensors& outputs, const Tensors& targets) {
                        return summed_cross_entropy(outputs[0], shard_sequence(targets[0], mesh["cp"]));
                      });
    sum_gradients(pipeline.layers(), mesh["cp"]);
    pipeline.step(batch, {.loss = StepOptions::Loss::Sum});
    expect_gradients(pipeline.parameters(), parameters(reference), mesh["pp"], 2e-5);
  });
}

TEST(ContextParallel, ShardsAreMirroredChunksAndGatheringSumsTheirGradients) {
  on_ranks(3, [](const Group& world) {
    const std::vector<std::vector<int64_t>> expected = {{0, 1, 7}, {2, 3, 6}, {4, 5}};
    const at::Tensor own = shard_sequence(at::arange(8), world, 0);
    EXPECT_TRUE(own.equal(at::tensor(expected[world.rank()])));

    const at::Tensor shard = own.to(at::kFloat).requires_grad_();
    const at::Tensor whole = gather_sequence(shard, world, -1);
    EXPECT_TRUE(whole.equal(at::arange(8, at::kFloat)));
    (whole.square() * (world.rank() + 1)).sum().backward();
    EXPECT_TRUE(shard.grad().equal(12 * shard.detach()));
  });
}

TEST(ContextParallel, ANamedInputIsCutLikeTheSequenceThatMayComeLast) {
  const auto run = [](const Group& group, int64_t table_length) {
    const Dropout dropout(0.5, "dropout");
    const auto place = [dropout](const Tensors& in) {
      return Tensors{dropout->forward(in[0] + in[1].slice(0, 0, in[0].size(2)), sample_keys(1, 0, 2))};
    };
    const Layers layers = {Layer("first", torch::nn::Identity()),
                           Layer("place", Layer::Body(dropout.ptr(), place)).read("table")};
    parallelize(layers, group, {{"first", ShardSequenceOutput{.dim = 2}}, {"place", ShardNamedInput{"table", 0}}});
    return forward(layers, {at::ones({2, 3, 11})}, {{"table", at::arange(table_length)}})[0];
  };
  on_ranks(2, [&](const Group& world) {
    EXPECT_TRUE(gather_sequence(run(world, 11), world, 2).equal(run(Group(), 11)));
    EXPECT_THAT([&] { run(world, 16); }, throws("'table'", "11 tokens", "has 16"));
  });
}

TEST(ContextParallel, SaysWhatAPlanOrABatchLacks) {
  const auto with = [](const Plan& plan, Kind kind = Kind::Causal, bool own_samples = false) {
    return [=] {
      on_ranks(2, [&](const Group& world) {
        const Layers layers = users_model(kind);
        parallelize(layers, world, plan);
        users_logits(layers, some_tokens(1, 12, own_samples ? world.rank() : 0));
      });
    };
  };
  const Plan::value_type cut = users_plan()[0];
  const Plan::value_type core = users_plan()[1];
  EXPECT_THAT(with({core}), throws("'blocks.0.core'", "has not been cut", "ShardSequenceInput"));
  for (const Kind kind : kKinds)
    EXPECT_THAT(with({cut}, kind), throws("would miss the other ranks' keys", "ContextParallel"));
  EXPECT_THAT(with({cut, core, {"blocks.0", ShardNamedInput{"sample_key"}}}), throws("'sample_key'", "sample_keys"));
  EXPECT_THAT(with({cut, {"blocks.*.core", ContextParallel()}}), throws("6 of the sequence's 12", "[1, 2, 6, 4]"));
  EXPECT_THAT(with({cut, {"blocks.*.core", ContextParallel{.dim = 2}}}), throws("dimension 2", "output_dim"));
  EXPECT_THAT(with({cut, {"blocks.*.qkv", ContextParallel()}}), throws("blocks.0.qkv", "Hooked"));
  EXPECT_THAT(with({cut, {"head", ContextParallel()}, core}), throws("'head'", "the query, the key and the value"));
  EXPECT_THAT(with({{"embed", ShardSequenceOutput{.dim = 3}}, core}), throws("'embed'", "dimension 3"));
  for (const Plan& plan : {users_plan(), Plan{{"embed", ShardSequenceInput()}, core}})
    EXPECT_THAT(with(plan, Kind::Causal, /*own_samples=*/true), throws("'embed'", "different tokens", "same batch"));
}

}  // namespace
}  // namespace braid::test
