#include <braid/nn/recompute.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/unet.h"

namespace braid::test {
namespace {

// Two linear layers `a` and `b`, and any forward over them.
struct Pair : torch::nn::Module {
  using Forward = std::function<at::Tensor(Pair& self, at::Tensor x)>;

  explicit Pair(Forward body) : body(std::move(body)) { randomize(*this, 0); }
  at::Tensor forward(const at::Tensor& x) { return body(*this, x); }

  Forward body;
  torch::nn::Linear a = register_module("a", torch::nn::Linear(6, 6));
  torch::nn::Linear b = register_module("b", torch::nn::Linear(6, 6));
  at::Tensor buffer = register_buffer("buffer", at::zeros({6}));
  at::Tensor unregistered;
};

Layers joined(const Stages& stages) {
  Layers layers;
  for (const Layers& stage : stages) layers.insert(layers.end(), stage.begin(), stage.end());
  return layers;
}

Layers traced(const std::shared_ptr<Pair>& model, const std::vector<std::string>& points = {}) {
  return joined(trace(model, {random({4, 6}, 0)}, points));
}

auto tracing(const Pair::Forward& body, const std::vector<std::string>& points = {}) {
  return [=] { traced(std::make_shared<Pair>(body), points); };
}

// On two ranks, at the example's shape and at others.
void expect_replays_like_forward(const Pair::Forward& body, const std::vector<std::string>& points = {}) {
  on_ranks(2, [&](const Group& world) {
    const auto model = std::make_shared<Pair>(body);
    Pair reference(body);
    Pipeline pipeline(trace(model, {random({4, 6}, 0)}, points), "ZB-H1", 1, world,
                      [](const Tensors& outputs, const Tensors& /*targets*/) { return outputs[0].square().sum(); });
    for (const int64_t rows : {4, 7, 4, 1}) {
      const at::Tensor x = random({rows, 6}, rows);
      const at::Tensor loss = reference.forward(x).square().sum();
      loss.backward();
      EXPECT_TRUE(close(pipeline.step({{x}}).loss, loss));
      expect_gradients(pipeline.parameters(), parameters(reference), world);
      descend(pipeline.parameters(), 1e-3);
      descend(parameters(reference), 1e-3);
    }
  });
}

TEST(Tracer, CutsWhereSubmodulesBeginAndKeepsTheNames) {
  const UNet model(2);
  const at::Tensor x = random({2, 3, 8, 8}, 0);
  const Layers layers = joined(trace(model, {x}, {"down.1", "up.1"}));
  ASSERT_EQ(layers.size(), 3);
  EXPECT_EQ(layers[1].name(), "down.1");
  std::vector<std::string> names;
  for (const Parameter& parameter : layers[1].parameters()) names.push_back(parameter.name());
  EXPECT_THAT(names, ::testing::ElementsAre("down.1.conv.weight", "down.1.norm.weight", "down.1.norm.bias",
                                            "up.0.conv.weight", "up.0.norm.weight", "up.0.norm.bias"));
  EXPECT_TRUE(layers[2].module().named_buffers().contains("up.1.norm.running_mean"));
}

TEST(Tracer, SendsOnlyWhatLaterStagesNeed) {
  const Layers layers = joined(trace(MlpStack(2), {random({2, 10}, 0)}, {"layers.1"}));
  const Tensors crossing = layers[0]({random({5, 10}, 0)});
  ASSERT_EQ(crossing.size(), 2);  // The second describes the model's inputs.
  EXPECT_TRUE(close(crossing[0], MlpStack(1)->forward(random({5, 10}, 0))));
}

TEST(Tracer, SizesInForwardAreNeverThoseOfAnotherShape) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    const int64_t rows = x.size(0);
    const at::Tensor y = self.a(x).view({rows * 2, 3}) / static_cast<double>(rows);
    pipe_split();
    const at::Tensor z = self.b(y.view({rows, 6})) + torch::arange(rows, x.options()).unsqueeze(1);
    return rows > 4 ? z.sin() : z * x;
  });
}

TEST(Tracer, StridesSurviveACut) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    const at::Tensor turned = self.a(x).t();
    pipe_split();
    return self.b(turned.t().contiguous().view(-1).view({-1, 6}));
  });
}

TEST(Tracer, FollowsChangesInPlaceAndThroughViews) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    at::Tensor out = torch::zeros({x.size(0), 12});
    out.narrow(1, 0, 6).copy_(self.a(x).relu_());
    at::Tensor gain = torch::tensor({1.0F, 2.0F});
    at::Tensor y = x * gain[1];
    gain += 1;
    pipe_split();
    y.select(1, 0).mul_(gain[1]);
    out.narrow(1, 6, 6) += self.b(y).unsqueeze_(0)[0];
    return out;
  });
}

TEST(Tracer, KeepsScopesWithoutGradientsAndDetachedValues) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    const at::Tensor y = self.a(x);
    const at::Tensor scale = [&] {
      const at::NoGradGuard no_grad;
      return y.abs().mean();
    }();
    pipe_split();
    return (self.b(y) * scale) + y.detach() + self.b->bias.data();
  });
}

TEST(Tracer, AWeightUsedInTwoStagesIsTied) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) { return self.a(self.b(self.a(x).tanh())); }, {"b"});
}

TEST(Tracer, ConstantsAndCachesThatForwardBuildsHaveElements) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    if (!self.unregistered.defined()) self.unregistered = at::tensor(std::vector<float>{1, 2, 3, 4, 5, 6}).log();
    std::vector<float> shifts = {5, 4, 3, 2, 1, 0};
    const at::Tensor y = self.a(x) + torch::from_blob(shifts.data(), {6});
    pipe_split();
    return self.b(y).index({at::indexing::Slice(), self.unregistered > 1}) * self.unregistered.sum().item<float>();
  });
}

TEST(Tracer, FollowsAValueThatChangesBetweenSteps) {
  on_ranks(2, [](const Group& world) {
    double scale = 1;
    int runs = 0;
    const Pair::Forward body = [&](Pair& self, const at::Tensor& x) {
      ++runs;
      const at::Tensor y = self.b(self.a(x) * scale);
      return scale > 2 ? y.tanh() : y / scale;
    };
    Pair reference(body);
    Pipeline pipeline(trace(std::make_shared<Pair>(body), {random({2, 6}, 0)}, {"b"}), "ZB-H1", 2, world,
                      [](const Tensors& outputs, const Tensors& /*targets*/) { return outputs[0].square().mean(); });
    recompute(pipeline.layers(), Recompute::Full);
    const Layers unscheduled = traced(std::make_shared<Pair>(body), {"b"});
    recompute(unscheduled, Recompute::Full);
    for (int step = 0; step < 3; ++step, ++scale) {
      const at::Tensor x = random({4, 6}, step);
      runs = 0;
      pipeline.step({{x}});
      forward(unscheduled, {x})[0].square().mean().backward();
      EXPECT_EQ(runs, 2);
      reference.forward(x).square().mean().backward();
      expect_gradients(pipeline.parameters(), parameters(reference), world);
      expect_gradients(parameters(unscheduled), parameters(reference));
    }
  });
}

TEST(Tracer, WithoutRetracingRunsForwardOnlyForNewShapes) {
  int runs = 0;
  const auto model = std::make_shared<Pair>([&](Pair& self, const at::Tensor& x) {
    ++runs;
    return self.a(x);
  });
  const Layers layers = joined(trace(model, {random({4, 6}, 0)}, {}, {.retrace = false}));
  for (const int64_t rows : {4, 4, 5, 4}) forward(layers, {random({rows, 6}, 0)});
  EXPECT_EQ(runs, 2);
}

TEST(Tracer, TracesAgainWhenAnUnregisteredTensorChanges) {
  const auto model = std::make_shared<Pair>([](Pair& self, auto x) { return self.a(x) * self.unregistered.exp(); });
  model->unregistered = at::zeros({});
  const Layers layers = joined(trace(model, {random({4, 6}, 0)}, {}, {.retrace = false}));
  model->unregistered.fill_(1);
  EXPECT_TRUE(close(forward(layers, {random({4, 6}, 1)})[0], model->forward(random({4, 6}, 1))));
}

TEST(Tracer, TracingChangesNoStatisticAndDrawsNothing) {
  namespace nn = torch::nn;
  const auto make = [] {
    nn::Sequential model(nn::Linear(6, 6), nn::Dropout(0.5), nn::BatchNorm1d(6), nn::Linear(6, 2));
    randomize(*model, 0);
    return model;
  };
  nn::Sequential model = make();
  nn::Sequential reference = make();
  const Layers layers = joined(trace({model.ptr(), [&](const Tensors& x) { return Tensors{model->forward(x[0])}; }},
                                     {random({4, 6}, 0)}, {"2"}));
  recompute(layers, Recompute::Selective);
  for (const bool training : {true, false, true}) {
    layers[0].module().train(training);
    reference->train(training);
    const at::Tensor x = random({5, 6}, 1);
    torch::manual_seed(1);
    const at::Tensor output = forward(layers, {x})[0];
    output.square().sum().backward();
    torch::manual_seed(1);
    const at::Tensor expected = reference->forward(x);
    expected.square().sum().backward();
    EXPECT_TRUE(output.equal(expected));
    EXPECT_TRUE(close(model->parameters()[0].grad(), reference->parameters()[0].grad()));
    for (const auto& buffer : model->named_buffers()) {
      EXPECT_TRUE(buffer.value().equal(reference->named_buffers()[buffer.key()])) << buffer.key();
    }
  }
}

TEST(Tracer, TakesStockRecurrentAndAttentionModules) {
  namespace nn = torch::nn;
  struct Mixed : nn::Module {
    at::Tensor forward(const at::Tensor& tokens) {
      const at::Tensor mask = nn::TransformerImpl::generate_square_subsequent_mask(tokens.size(0));
      return block(std::get<0>(lstm(embed(tokens))), mask);
    }
    nn::Embedding embed = register_module("embed", nn::Embedding(11, 8));
    nn::LSTM lstm = register_module("lstm", nn::LSTM(8, 8));
    nn::TransformerEncoderLayer block = register_module(
        "block", nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(9).dropout(0)));
  };
  const auto model = std::make_shared<Mixed>();
  const Layers layers = trace_layers(model, {at::zeros({3, 2}, at::kLong)}, {"embed", "lstm", "block"});
  const at::Tensor tokens = at::arange(20).remainder(11).view({5, 4});
  EXPECT_TRUE(close(forward(layers, {tokens})[0], model->forward(tokens)));
  EXPECT_LT(layers[0].cost(), layers[2].cost());
}

TEST(Tracer, RefusesDataDependentControlFlowAndShapes) {
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return x.sum().item<float>() > 0 ? self.a(x) : x; }),
              throws("data-dependent control flow", "aten::item"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return self.a(x).equal(x) ? x : -x; }),
              throws("data-dependent control flow"));
  EXPECT_THAT(tracing([](Pair&, const at::Tensor& x) { return torch::rand({}).is_nonzero() ? x : -x; }),
              throws("data-dependent control flow"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return self.a(x).index({x > 0}); }),
              throws("data-dependent shape", "aten::index"));
  EXPECT_THAT(tracing([](Pair&, const at::Tensor& x) { return x * x.data_ptr<float>()[0]; }),
              throws<c10::Error>("has no elements"));

  const Layers hidden = traced(std::make_shared<Pair>(
      [](Pair&, const at::Tensor& x) { return x.repeat_interleave((x.select(1, 0) > -100).to(at::kLong), 0); }));
  EXPECT_THAT([&] { forward(hidden, {random({4, 6}, 0)}); }, throws("data-dependent shape", "repeat_interleave"));
}

struct Reversed : torch::autograd::Function<Reversed> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) { return x * 1; }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& grads) { return {-grads[0]}; }
};

TEST(Tracer, RefusesWhatAReplayWouldGetWrong) {
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return self.b(Reversed::apply(self.a(x))); }),
              throws("autograd function", "Reversed", "TORCH_LIBRARY"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) {
                const at::Tensor y = self.a(x);
                y.register_hook([](const at::Tensor& grad) { return -grad; });
                return self.b(y);
              }),
              throws("a hook on a tensor"));
  EXPECT_THAT(tracing([calls = at::zeros({})](Pair&, const at::Tensor& x) { return x * calls.add_(1); }),
              throws("aten::add_", "register_buffer"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) {
                if (!self.unregistered.defined()) self.unregistered = at::zeros({6});
                return self.unregistered.add_(x.sum(0)) + x;
              }),
              throws("keeps a tensor", "register_buffer"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) {
                at::Tensor y = self.a(x);
                const at::Tensor row = y[0];
                pipe_split();
                row.zero_();
                return y;
              }),
              throws("cut 1", "aten::zero_", "another view"));
}

TEST(Tracer, AnOpaqueCallMayDoWhatATraceCannotFollow) {
  expect_replays_like_forward(
      [](Pair& self, const at::Tensor& x) {
        const auto positive_rows = [b = self.b.get()](const Tensors& inputs) {
          const at::Tensor rows = inputs[0].select(1, 0).gt(0).nonzero().flatten();
          const at::Tensor changed = Reversed::apply(b->forward(inputs[0].index_select(0, rows)));
          return Tensors{inputs[0].index_add(0, rows, changed), inputs[1]};
        };
        const Tensors outputs = opaque_call(*self.b, positive_rows, {self.a(x), at::Tensor()});
        return outputs[1].defined() ? x : outputs[0].view(-1);
      },
      {"b"});

  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    Tensors parts;
    for (const int64_t width : {2, 5}) {
      const auto first_columns = [width](const Tensors& inputs) { return Tensors{inputs[0].narrow(1, 0, width)}; };
      parts.push_back(opaque_call(self, first_columns, {self.b(self.a(x))})[0]);
    }
    pipe_split();
    return at::cat(parts, 1);
  });

  const Layers layers = traced(std::make_shared<Pair>([](Pair& self, const at::Tensor& x) {
    const auto count = [&self](const Tensors& inputs) { return Tensors{inputs[0].index({self.buffer.add_(1) > 0})}; };
    return opaque_call(self, count, {x[0]})[0];
  }));
  forward(layers, {random({4, 6}, 0)});
  EXPECT_TRUE(layers[0].module().named_buffers()["buffer"].equal(at::ones({6})));
}

TEST(Tracer, RefusesStateThatAReplayWouldNotKeepUp) {
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) {
                self.buffer.add_(x.detach().mean(0));
                pipe_split();
                return self.b(x - self.buffer);
              }),
              throws("aten::add_ changes 'buffer'", "both sides of a cut"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return x - (self.buffer = self.buffer + x.mean(0)); }),
              throws("keeps a tensor", "in place"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return x * self.buffer.data_ptr<float>()[0]; }),
              throws<c10::Error>("has no elements"));
}

TEST(Tracer, TakesOperatorsThatZerosDoNotSuit) {
  expect_replays_like_forward([](Pair& self, const at::Tensor& x) {
    const at::Tensor y = x.matmul((self.a->weight + (5 * at::eye(6))).inverse());
    pipe_split();
    return self.b(y) + at::remainder(y.gt(0).to(at::kLong), y.gt(-100).to(at::kLong));
  });
}

TEST(Tracer, RefusesBadSplitPointsAndTracesThatNoLongerFit) {
  const auto both = [](Pair& self, const at::Tensor& x) { return self.b(self.a(x)); };
  EXPECT_THAT(tracing(both, {"c"}), throws("'c' is not a submodule", "a, b"));
  EXPECT_THAT(tracing(both, {"b", "a"}), throws("'a' must begin after 'b'"));
  EXPECT_THAT(tracing([](Pair& self, const at::Tensor& x) { return self.a(x); }, {"b"}),
              throws("cannot tell where 'b' begins", "pipe_split"));

  const Layers layers = traced(std::make_shared<Pair>([](Pair& self, at::Tensor x) {
    x = x.size(0) == 5 ? self.b(x) : self.a(x);
    if (x.size(0) != 6) pipe_split();
    return self.b(x);
  }));
  EXPECT_THAT([&] { forward(layers, {random({5, 6}, 0)}); }, throws("'stage0' uses 'b.bias'"));
  EXPECT_THAT([&] { forward(layers, {random({6, 6}, 0)}); }, throws("pipe_split 0 times"));
  EXPECT_THAT([&] { layers[1]({random({4, 6}, 0)}); }, throws("in their order"));
  const Tensors crossing = layers[0]({random({4, 6}, 0)});
  layers[0].module().eval();
  EXPECT_THAT([&] { layers[1](crossing); }, throws("another trace", "train or eval"));
}

}  // namespace
}  // namespace braid::test
