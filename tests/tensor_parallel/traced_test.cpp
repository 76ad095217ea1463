#include <braid/comm/counter.h>
#include <braid/comm/mesh.h>
#include <braid/context_parallel/context_parallel.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/nn/recompute.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>
#include <braid/tensor_parallel/parallelize.h>

#include "tests/expert_parallel/mixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace braid::test {
namespace {

namespace nn = torch::nn;

constexpr int64_t kWords = 11;
constexpr int64_t kWidth = 12;
constexpr int64_t kHeads = 3;

// Its views have sizes that the plan changes.
struct TracedBlock : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor whole = norm(x);
    const auto heads = [&](nn::Linear& projection) {
      const at::Tensor y = projection(whole);
      return y.view({y.size(0), y.size(1), y.size(2) / (kWidth / kHeads), kWidth / kHeads}).transpose(1, 2);
    };
    const at::Tensor q = heads(query);
    const at::Tensor v = heads(value);
    return x + out(q.matmul(v.mT()).softmax(-1).matmul(v).transpose(1, 2).flatten(2));
  }

  Hooked<nn::LayerNorm> norm = register_module("norm", Hooked<nn::LayerNorm>(nn::LayerNormOptions({kWidth})));
  nn::Linear query = register_module("query", nn::Linear(kWidth, kWidth));
  nn::Linear value = register_module("value", nn::Linear(kWidth, kWidth));
  Hooked<nn::Linear> out = register_module("out", Hooked<nn::Linear>(kWidth, kWidth));
};

struct TracedNet : nn::Module {
  TracedNet() {
    for (int i = 0; i < 2; ++i) blocks->push_back(std::make_shared<TracedBlock>());
    randomize(*this, 0);
  }

  at::Tensor forward(const at::Tensor& tokens) {
    const at::Tensor first = embed(tokens);
    at::Tensor x = first;
    for (const auto& block : *blocks) x = block->as<TracedBlock>()->forward(x);
    return head(norm(x + first));
  }

  Hooked<nn::Embedding> embed = register_module("embed", Hooked<nn::Embedding>(kWords, kWidth));
  nn::ModuleList blocks = register_module("blocks", nn::ModuleList());
  Hooked<nn::LayerNorm> norm = register_module("norm", Hooked<nn::LayerNorm>(nn::LayerNormOptions({kWidth})));
  Hooked<nn::Linear> head = register_module("head", Hooked<nn::Linear>(kWidth, kWords));
};

Plan net_plan(Distribution stream) {
  const Partition heads = query_heads(kHeads, kHeads);
  Plan plan = {{"embed", VocabularyParallel{stream}},
               {"blocks.*.query", Colwise{heads}},
               {"blocks.*.value", Colwise{heads}},
               {"blocks.*.out", Rowwise{heads, stream}},
               {"head", Colwise{.gather_output = true}}};
  if (stream == kReplicated) return plan;
  for (const char* norm : {"blocks.*.norm", "norm"})
    plan.emplace_back(norm, SequenceParallel{.fixed_length = stream.is_sequence});
  return plan;
}

at::Tensor words(int64_t seq, int seed) { return (random({4, seq}, seed) * 100).to(at::kLong).remainder(kWords); }

Layers traced_net(const TraceOptions& options = {}) {
  return trace_layers(std::make_shared<TracedNet>(), {words(5, 0)}, {"embed", "blocks.0", "blocks.1", "head"}, options);
}

TEST(TracedTensorParallel, APipelineOfTracedLayersHasTheGradientsOfOneProcess) {
  for (const Distribution stream : {kReplicated, sharded(1), sharded_sequence(1)}) {
    for (const bool retrace : {false, true}) {
      on_ranks(4, [&](const Group& world) {
        const Mesh mesh(world, {{"pp", 2}, {"tp", 2}});
        const Layers layers = traced_net({retrace});
        parallelize(layers, mesh["tp"], net_plan(stream));
        Pipeline pipeline(split(layers, {"blocks.1"}), "ZB-H1", 2, mesh["pp"],
                          [](const Tensors& y, const Tensors&) { return y[0].square().mean(); });
        if (retrace) recompute(pipeline.layers(), Recompute::Selective);
        TracedNet reference;
        // The first rank has as many tokens of 5 as of 6, and the second has none of 1.
        for (const int seq : {5, 6, 1, 5}) {
          const at::Tensor loss = reference.forward(words(seq, seq)).square().mean();
          loss.backward();
          EXPECT_TRUE(close(pipeline.step({{words(seq, seq)}}).loss, loss));
          expect_gradients(pipeline.parameters(), parameters(reference), mesh["pp"]);
        }
      });
    }
  }
}

TEST(TracedTensorParallel, TracingAddsNoCollectiveAndComposesWithFsdp) {
  on_ranks(6, [](const Group& world) {
    const Mesh mesh(world, {{"dp", 2}, {"tp", 3}});
    const Layers layers = traced_net();
    parallelize(layers, mesh["tp"], net_plan(kReplicated));
    fully_shard(layers, mesh["dp"]);
    TracedNet reference;
    for (int replica = 0; replica < 2; ++replica) (reference.forward(words(7, replica)).square().mean() / 2).backward();
    forward(layers, {words(7, mesh["dp"].rank())})[0].square().mean().backward();
    expect_gradients(parameters(layers), parameters(reference));

    const at::NoGradGuard no_grad;
    const CommCounter counter;
    forward(layers, {words(3, 0)});
    EXPECT_EQ(counter.count("tp", Operation::AllReduce), 3);
  });
}

struct CausalCore : nn::Module {
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) const {
    return at::scaled_dot_product_attention(query, key, value, {}, 0, /*is_causal=*/true, scale);
  }

  double scale = 0.2;
};

// A trace can follow neither its experts' loop nor, once the plan is applied, its attention.
struct RoutedNet : nn::Module {
  static constexpr int64_t kDim = LoopedExpertsImpl::kDim;
  static constexpr int64_t kExperts = 3;

  RoutedNet() { randomize(*this, 0); }

  at::Tensor forward(const at::Tensor& tokens) {
    at::Tensor x = embed(tokens);
    x = x + sequence_positions(x.size(1)).unsqueeze(1).sin();
    const at::Tensor attended = core->forward(query(x), x, x);
    const at::Tensor rows = attended.flatten(0, 1);
    const at::Tensor choices = rows.narrow(1, 0, kExperts).argmax(1);
    const at::Tensor order = choices.argsort();
    const at::Tensor counts = choices.unsqueeze(1).eq(at::arange(kExperts)).sum(0);
    const at::Tensor sorted = rows.index_select(0, order);
    // On zeros, no expert has a row, and the loop would have nothing to join.
    const auto run = [this](const Tensors& in) {
      const at::Tensor all = in[1].clone();
      all[0] += in[0].size(0) - all.sum();
      return Tensors{experts->forward(in[0], all, in[2])};
    };
    const at::Tensor mixed = opaque_call(*experts, run, {sorted, counts, sorted.narrow(1, 0, 1)})[0];
    return head(rows.index_add(0, order, mixed).view_as(x));
  }

  Hooked<nn::Embedding> embed = register_module("embed", Hooked<nn::Embedding>(kWords, kDim));
  nn::Linear query = register_module("query", nn::Linear(kDim, kDim));
  std::shared_ptr<HookedImpl<CausalCore>> core = register_module("core", std::make_shared<HookedImpl<CausalCore>>());
  std::shared_ptr<HookedImpl<LoopedExpertsImpl>> experts =
      register_module("experts", std::make_shared<HookedImpl<LoopedExpertsImpl>>(kExperts));
  nn::Linear head = register_module("head", nn::Linear(kDim, kWords));
};

TEST(TracedTensorParallel, AUsersAttentionAndExpertsAreContextAndExpertParallel) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"cp", 2}});
    const Layers layers = trace_layers(std::make_shared<RoutedNet>(), {words(5, 0)}, {"embed", "experts", "head"});
    parallelize(layers, mesh["cp"], {{"embed", ShardSequenceOutput()}, {"core", ContextParallel()}});
    parallelize(layers, mesh["cp"], {{"experts", ExpertParallel()}});
    Pipeline pipeline(split(layers, {"experts"}), "1F1B", 1, mesh["pp"],
                      [](const Tensors& y, const Tensors&) { return y[0].square().sum(); });
    fully_shard(pipeline.layers(), mesh["cp"], {.reduce = Reduce::Sum});
    RoutedNet reference;
    for (const int seq : {7, 8}) {
      reference.forward(words(seq, seq)).square().sum().backward();
      pipeline.step({{words(seq, seq)}});
      expect_gradients(pipeline.parameters(), parameters(reference), mesh["pp"]);
    }
  });
}

TEST(TracedTensorParallel, APlanNamesTheModulesOfTheTracedModel) {
  const Layers layers = traced_net();
  EXPECT_THAT([&] { parallelize(layers, Group(), {{"blocks.*.qeury", Colwise()}}); },
              throws("'blocks.*.qeury'", "in no layer"));
  EXPECT_THAT([&] { parallelize(layers, Group(), {{"blocks.*.query", Rowwise()}}); }, throws("braid::Hooked"));
}

}  // namespace
}  // namespace braid::test
