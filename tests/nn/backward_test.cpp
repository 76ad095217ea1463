#include <braid/nn/backward.h>
#include <braid/nn/recompute.h>
#include <braid/ops/ops.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>

namespace braid::test {
namespace {

namespace nn = torch::nn;

template <typename Holder, typename Forward>
Layer layer_of(Holder module, const Forward& forward) {
  randomize(*module, 3);
  return Layer("layer", {module.ptr(), [=](Tensors x) mutable { return detail::as_tensors(forward(module, x[0])); }});
}

// Each takes [4, 6, 10].
struct Graph {
  const char* name;
  Layer (*make)();
};
const Graph kGraphs[] = {
    {"Mlps", [] { return Layer("layer", MlpStack(3)); }},
    {"WeightUsedTwice", [] { return layer_of(nn::Linear(10, 10), [](auto& f, auto x) { return f(f(x).tanh()); }); }},
    {"WeightComputedFirst",
     [] {
       return layer_of(nn::Linear(10, 10), [](auto& f, auto x) {
         const at::Tensor weight = f->weight.softmax(0) + f->bias;
         return x.matmul(weight).sin().matmul(weight);
       });
     }},
    {"OperatorWithSeveralOutputs",
     [] {
       return layer_of(nn::LayerNorm(std::vector<int64_t>{10}), [](auto& f, auto x) {
         const Tensors parts = at::cat({f(x), f->weight.expand_as(x)}, 2).chunk(4, 2);
         return Tensors{parts[0] * parts[3], parts[1]};
       });
     }},
    {"OutputsWithoutInputOrWeight",
     [] {
       return layer_of(nn::Linear(10, 3), [](auto& f, auto x) { return Tensors{f->weight * 2, x.exp(), f(x), x > 0}; });
     }},
    {"InPlaceOnAView",
     [] {
       return layer_of(nn::Linear(10, 10), [](auto& f, auto x) {
         at::Tensor y = f(x);
         y.select(1, 2).mul_(f->bias);
         return y.relu_();
       });
     }},
    {"Lstm", [] { return layer_of(nn::LSTM(10, 5), [](auto& f, auto x) { return std::get<0>(f(x)); }); }},
    {"Attention",
     [] {
       return layer_of(nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(10, 2).dim_feedforward(7)),
                       [](auto& f, auto x) { return f(x); });
     }},
    {"ConvolutionAndBatchNorm",
     [] {
       return layer_of(
           nn::Sequential(nn::Conv1d(nn::Conv1dOptions(6, 5, 3).bias(false)), nn::BatchNorm1d(5), nn::Dropout(0.3)),
           [](auto& f, auto x) { return f->forward(x); });
     }},
    {"FusedOperators",
     [] {
       return layer_of(nn::Linear(10, 12), [](auto& f, auto x) {
         const at::Tensor qkv = ops::rms_norm(ops::linear(x, f->weight), f->bias, 1e-5);
         return ops::swiglu(ops::packed_attention(qkv, 1, 1));
       });
     }},
};

struct Forwarded {
  explicit Forwarded(const Layer& layer, uint64_t seed = 0) : inputs{random({4, 6, 10}, seed).requires_grad_()} {
    torch::manual_seed(seed);
    outputs = layer(inputs);
    for (const at::Tensor& output : outputs) gradients.push_back(random(output.sizes(), ++seed));
  }

  // The input's gradient, by LibTorch alone.
  at::Tensor plain_backward() const {
    at::Tensor loss = at::zeros({});
    for (size_t i = 0; i < outputs.size(); ++i) loss = loss + (outputs[i] * gradients[i]).sum();
    loss.backward();
    return inputs[0].grad();
  }

  Tensors inputs;
  Tensors outputs;
  Tensors gradients;
};

int matrix_products(const std::function<void()>& function) {
  static int count;
  count = 0;
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        count += std::string_view(call.name()).ends_with("mm") ? 1 : 0;
        return nullptr;
      }));
  function();
  at::removeCallback(handle);
  return count;
}

class AnyGraph : public ::testing::TestWithParam<std::tuple<Graph, Recompute>> {
 protected:
  // Two microbatches are in flight at once, as in a schedule.
  static void expect_plain_result(const std::function<Tensors(const Forwarded&, const Forwarded&)>& backward) {
    const auto [graph, mode] = GetParam();
    const Layer layer = graph.make();
    const Layer reference = graph.make();
    recompute(layer, mode);
    const Forwarded first(layer, 1);
    const Forwarded second(layer, 2);
    const at::Tensor random_state = at::detail::getDefaultCPUGenerator().get_state();
    const Tensors input_gradients = backward(first, second);
    EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(random_state));

    const ops::PlainScope plain;
    EXPECT_TRUE(close(input_gradients[0], Forwarded(reference, 1).plain_backward()));
    EXPECT_TRUE(close(input_gradients[1], Forwarded(reference, 2).plain_backward()));
    expect_gradients(layer.parameters(), reference.parameters());
    for (const auto& buffer : reference.module().named_buffers()) {
      EXPECT_TRUE(layer.module().named_buffers()[buffer.key()].equal(buffer.value())) << buffer.key();
    }
  }
};

TEST_P(AnyGraph, StageBackwardEqualsPlainBackward) {
  expect_plain_result([](const Forwarded& a, const Forwarded& b) {
    return Tensors{stage_backward(a.outputs, a.gradients, a.inputs)[0],
                   stage_backward(b.outputs, b.gradients, b.inputs)[0]};
  });
}

TEST_P(AnyGraph, SplitBackwardEqualsPlainBackward) {
  expect_plain_result([](const Forwarded& a, const Forwarded& b) {
    auto [first, first_rest] = backward_inputs(a.outputs, a.gradients, a.inputs);
    auto [second, second_rest] = backward_inputs(b.outputs, b.gradients, b.inputs);
    backward_weights(std::move(first_rest));
    backward_weights(std::move(second_rest));
    return Tensors{first[0], second[0]};
  });
}

constexpr std::array kModeNames = {"", "Selective", "Full"};

INSTANTIATE_TEST_SUITE_P(Backward, AnyGraph,
                         ::testing::Combine(::testing::ValuesIn(kGraphs),
                                            ::testing::Values(Recompute::None, Recompute::Selective, Recompute::Full)),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param).name) +
                                  kModeNames[static_cast<int>(std::get<1>(test.param))];
                         });

TEST(SplitBackward, SharesTheWorkOfOneBackward) {
  const Layer layer("layer", MlpStack(3));
  const Forwarded run(layer);
  WeightPass rest;
  EXPECT_EQ(matrix_products([&] { rest = backward_inputs(run.outputs, run.gradients, run.inputs).second; }), 6);
  for (const Parameter& parameter : layer.parameters()) EXPECT_FALSE(parameter.tensor().grad().defined());
  EXPECT_EQ(matrix_products([&] { backward_weights(std::move(rest)); }), 6);
}

// A layer of two products that shows which of its activations are alive, and how often it has run.
struct Watched {
  struct Seen {
    int runs = 0;
    std::map<std::string, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  };

  std::set<std::string> alive() const {
    std::set<std::string> names;
    for (const auto& [name, storage] : seen->storages) {
      if (!storage.expired()) names.insert(name);
    }
    return names;
  }

  std::shared_ptr<Seen> seen = std::make_shared<Seen>();
  Layer layer = layer_of(nn::Linear(10, 10), [seen = seen](auto& f, auto x) {
    ++seen->runs;
    const auto watch = [&](const char* name, const at::Tensor& tensor) {
      seen->storages.insert_or_assign(name, tensor.storage().getWeakStorageImpl());
      return tensor;
    };
    return f(watch("sine", watch("product", f(x)).sin())) * 2;
  });
};
using Names = std::set<std::string>;

TEST(SplitBackward, EachPassFreesWhatItNoLongerNeeds) {
  for (const Recompute mode : {Recompute::None, Recompute::Full}) {
    const Watched watched;
    recompute(watched.layer, mode);
    const Forwarded run(watched.layer);
    WeightPass rest = backward_inputs(run.outputs, run.gradients, run.inputs).second;
    EXPECT_EQ(watched.alive(), Names{"sine"});
    backward_weights(std::move(rest));
    EXPECT_EQ(watched.alive(), Names{});
    EXPECT_EQ(watched.seen->runs, mode == Recompute::None ? 1 : 2);
  }
}

TEST(SplitBackward, HooksRunOnce) {
  for (const Recompute mode : {Recompute::None, Recompute::Full}) {
    const auto make = [] {
      const Layer layer = layer_of(nn::Linear(10, 10), [](auto& f, auto x) {
        at::Tensor y = f(x.flatten(0, 1));
        y.register_hook([](const at::Tensor& gradient) { return gradient * 3; });
        return y.sin();
      });
      layer.parameters()[0].tensor().register_hook([](const at::Tensor& gradient) { return gradient * 5; });
      return layer;
    };
    const Layer layer = make();
    const Layer reference = make();
    recompute(layer, mode);
    const Forwarded run(layer);
    backward_weights(backward_inputs(run.outputs, run.gradients, run.inputs).second);
    Forwarded(reference).plain_backward();
    expect_gradients(layer.parameters(), reference.parameters());
  }
}

TEST(StageBackward, AnUnusedOrIntegerInputGetsNoGradient) {
  const Tensors inputs = {at::ones({2}).requires_grad_(), at::ones({2}).requires_grad_(), at::arange(2)};
  const Tensors gradients = stage_backward({(inputs[0] * inputs[2]).sum()}, {}, inputs);
  EXPECT_TRUE(gradients[0].equal(at::arange(2, at::kFloat)));
  EXPECT_FALSE(gradients[1].defined());
  EXPECT_FALSE(gradients[2].defined());
}

TEST(StageBackward, RefusesWhatItCannotDifferentiate) {
  const at::Tensor inner = at::ones({2}).requires_grad_() * 2;
  EXPECT_THAT([&] { stage_backward({inner.sum()}, {}, {inner}); }, throws("input 0", "not a leaf"));
  EXPECT_THAT([&] { stage_backward({inner}, {}, {}); }, throws("1 outputs, but got 0"));
}

TEST(Recompute, KeepsOnlyWhatItsModeSays) {
  const std::pair<Recompute, Names> modes[] = {
      {Recompute::None, {"product", "sine"}}, {Recompute::Selective, {}}, {Recompute::Full, {}}};
  for (const auto& [mode, kept] : modes) {
    const Watched watched;
    recompute(watched.layer, mode);
    const Forwarded run(watched.layer);
    EXPECT_EQ(watched.alive(), kept);
    run.plain_backward();
    EXPECT_EQ(watched.alive(), Names{});
  }
}

TEST(Recompute, OnlySelectiveTakesTheProductsOfTheFirstRun) {
  const auto make = [] {
    return layer_of(nn::Linear(10, 10), [](auto& f, auto x) { return at::linear(x, f->weight, f->bias).sin(); });
  };
  for (const Recompute mode : {Recompute::Selective, Recompute::Full}) {
    const Layer layer = make();
    recompute(layer, mode);
    const Forwarded run(layer);
    // Unnoticed by autograd, so only a product that is computed again sees it.
    layer.parameters()[1].tensor().variable_data().add_(1);
    EXPECT_EQ(static_cast<bool>(close(run.plain_backward(), Forwarded(make()).plain_backward())),
              mode == Recompute::Selective);
  }
}

TEST(Recompute, SelectiveComputesAResultAgainThatHasBeenChangedInPlace) {
  const auto make = [] {
    return layer_of(nn::Linear(10, 10),
                    [](auto& f, auto x) { return ops::linear(x, f->weight, f->bias).mul_(2).sin(); });
  };
  const Layer layer = make();
  recompute(layer, Recompute::Selective);
  EXPECT_TRUE(close(Forwarded(layer).plain_backward(), Forwarded(make()).plain_backward()));
}

TEST(Recompute, RunsAgainUnderTheAutocastOfTheFirstRun) {
  const Layer layer("layer", MlpStack(2));
  const Layer reference("layer", MlpStack(2));
  recompute(layer);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const Forwarded run(layer);
  const Forwarded expected(reference);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  at::autocast::clear_cache();
  EXPECT_TRUE(close(run.plain_backward(), expected.plain_backward()));
  expect_gradients(layer.parameters(), reference.parameters());
}

TEST(Recompute, RefusesWhatItWouldGetWrong) {
  const at::Tensor outside = at::ones({10}).requires_grad_().exp();
  const Layer capturing("capturing", {nullptr, [&](Tensors x) { return Tensors{x[0] * outside}; }});
  recompute(capturing);
  EXPECT_THAT([&] { const Forwarded run(capturing); }, throws("'capturing'", "pass that as an input"));
}

}  // namespace
}  // namespace braid::test
