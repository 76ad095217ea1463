// TorchScript modules that C++ defines. tests/python/test_torchscript.py has those that Python exports.

#include <braid/checkpoint/checkpoint.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/sync_batch_norm.h>
#include <braid/nn/gather.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/script_layers.h>
#include <braid/pipeline/tracer.h>

#include "tests/data_parallel/fully_shard_fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"
#include "tests/ops/peak_bytes.h"

namespace braid::test {
namespace {

constexpr int64_t kWidth = MlpStackImpl::kDim;

torch::jit::Module normed_script(const std::string& name, uint64_t seed, int64_t width = kWidth) {
  torch::jit::Module module(name);
  module.register_attribute("training", c10::BoolType::get(), true);
  module.register_parameter("weight", (0.3 * random({width, width}, seed)).requires_grad_(), /*is_buffer=*/false);
  module.register_buffer("mean", at::zeros({width}));
  module.register_buffer("variance", at::ones({width}));
  module.define(R"(
    def forward(self, x):
        x = torch.linear(x, self.weight)
        return torch.tanh(torch.batch_norm(x, None, None, self.mean, self.variance, self.training, 0.1, 1e-5, False))
  )");
  return module;
}

// A module with the submodules a, b, c and d.
torch::jit::Module script_of(const std::string& body, const std::string& arguments = "x", int64_t width = kWidth) {
  torch::jit::Module module("Net");
  module.register_attribute("training", c10::BoolType::get(), true);
  for (uint64_t seed = 0; const char* name : {"a", "b", "c", "d"}) {
    module.register_module(name, normed_script(name, seed++, width));
  }
  module.define(fmt::format("def forward(self, {}):\n{}\n", arguments, body));
  return module;
}

torch::jit::Module chain_script(int64_t width = kWidth) {
  return script_of("  return self.d.forward(self.c.forward(self.b.forward(self.a.forward(x)))) + x", "x", width);
}

TEST(ScriptModule, SharesTensorsNamesAndModeWithTheScript) {
  torch::jit::Module script = chain_script();
  ScriptModule module(script);
  const torch::jit::Module b = script.attr("b").toModule();
  EXPECT_TRUE(module->named_parameters()["b.weight"].is_same(b.attr("weight").toTensor()));
  EXPECT_TRUE(module->named_buffers()["b.mean"].is_same(b.attr("mean").toTensor()));
  EXPECT_EQ(parameters(script).back().name(), "d.weight");

  const at::Tensor x = random({4, kWidth}, 0);
  const Layers layers = script_layers(script);
  layers[0].module().eval();
  EXPECT_FALSE(b.is_training());
  EXPECT_FALSE(module->is_training());
  EXPECT_TRUE(close(forward(layers, {x})[0], script.forward({x}).toTensor()));
  EXPECT_FALSE(b.attr("mean").toTensor().any().item<bool>());
  script.train();
  module->forward({x});
  EXPECT_TRUE(b.attr("mean").toTensor().any().item<bool>());
}

TEST(ScriptLayer, TakesAndReturnsAnyStructureOfTensors) {
  const Layer layer("net", script_of("  return (pair[0] * n, None), [pair[1], rest[1] + offset], bias is None",
                                     "pair: Tuple[Tensor, Tensor], n: int, bias: Optional[Tensor], "
                                     "rest: List[Tensor], offset: float = 0.5"));
  const auto number = [](double value) { return at::full({}, value); };
  const Tensors outputs = layer({number(1), number(2), at::full({}, 3), {}, number(4), number(5)});
  ASSERT_EQ(outputs.size(), 5);
  EXPECT_EQ(outputs[0].item<double>(), 3);
  EXPECT_FALSE(outputs[1].defined());
  EXPECT_EQ(outputs[2].item<double>(), 2);
  EXPECT_EQ(outputs[3].item<double>(), 5.5);
  EXPECT_TRUE(outputs[4].item<bool>());
  EXPECT_EQ(layer.parameters()[0].name(), "net.a.weight");

  EXPECT_THAT([&] { layer({number(1)}); }, throws("given 1 tensors", "none for 'pair'"));
  EXPECT_THAT([&] { layer({number(1), number(2), at::ones({2})}); }, throws("2 elements", "int 'n'"));
  EXPECT_THAT([&] { Layer("", ScriptModule(chain_script()))({number(1), number(2)}); }, throws("takes only 1"));
  EXPECT_THAT([&] { Layer("", script_of("  return 'text'"))({number(1)}); }, throws("returned a str"));
  EXPECT_THAT([&] { Layer("", torch::jit::Module("Empty")); }, throws("Empty has no forward"));
}

TEST(ScriptLayers, RefuseWrongNamesAndImpossibleCuts) {
  const auto cutting = [](const std::string& body, const std::vector<std::string>& names) {
    return [=] { script_layers(script_of(body), names); };
  };
  const std::string two = "  return self.b.forward(self.a.forward(x))";
  EXPECT_THAT(cutting(two, {"a", "bb"}), throws("'bb' is not a submodule", "did you mean 'b'"));
  EXPECT_THAT(cutting(two, {"a", "c"}), throws("'c'", "never uses it"));
  EXPECT_THAT(cutting(two, {"b", "a"}), throws("'a'", "runs it before 'b'"));
  EXPECT_THAT(cutting(two, {"a", "a"}), throws("'a'", "named twice"));
  const std::string loop = "  for i in range(x.size(0)):\n    x = self.b.forward(self.a.forward(x))\n  return x";
  EXPECT_THAT(cutting(loop, {"a", "b"}), throws("'b'", "same statement as 'a'", "trace_layers"));
  EXPECT_THAT(cutting(loop, {}), throws("'b'", "same statement as 'a'"));
  EXPECT_THAT(cutting("  return self.a.forward(self.b.forward(self.a.forward(x)))", {"a", "b"}),
              throws("'b'", "changes 'a.mean'", "both sides"));
  const std::string view = "  y = self.a.forward(x)\n  row = y[0]\n  z = self.b.forward(x)\n  y += z\n  return row";
  EXPECT_THAT(cutting(view, {"a", "b"}), throws("'b'", "aten::add_", "another view"));
  EXPECT_THAT([] { script_layers(chain_script())[1]({at::ones({2, kWidth})}); }, throws("'b'", "layer before it"));
}

TEST(ScriptLayers, BeginAtAWeightThatForwardUsesItself) {
  torch::jit::Module script = script_of("  return torch.linear(self.a.forward(x), self.c.weight)");
  const Layers layers = script_layers(script, {"a", "c"});
  EXPECT_EQ(layers[1].parameters().front().name(), "c.weight");
  EXPECT_EQ(layers[1].cost(), kWidth * kWidth);
  const at::Tensor x = random({4, kWidth}, 0);
  EXPECT_TRUE(close(forward(layers, {x})[0], script.forward({x}).toTensor()));
}

TEST(ScriptLayers, AreGatheredOneAtATime) {
  on_ranks(4, [](const Group& world) {
    constexpr int64_t kWide = 128;
    constexpr int64_t kMatrixBytes = kWide * kWide * 4;
    const torch::jit::Module script = chain_script(kWide);
    const c10::weak_intrusive_ptr<c10::StorageImpl> loaded =
        parameters(script)[0].tensor().storage().getWeakStorageImpl();
    const Layers layers = script_layers(script);
    fully_shard(layers, world);
    EXPECT_TRUE(loaded.expired());
    const at::Tensor x = random({2, kWide}, 0);
    EXPECT_LT(peak_bytes([&] { forward(layers, {x}); }), 1.5 * kMatrixBytes);
    // One layer's weight and gradient, and a quarter of each of the four gradients.
    EXPECT_LT(peak_bytes([&] { loss_of(layers, x).backward(); }), 3.5 * kMatrixBytes);

    std::ostringstream file;
    EXPECT_THAT([&] { script.save(file); }, throws<c10::Error>("braid::gather_model"));
  });
}

TEST(ScriptLayers, RunUnderAPipelineAndFsdpAfterTheExecutorHasWarmedUp) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
    torch::jit::Module script = chain_script();
    torch::jit::Module plain = chain_script();
    const auto mean_square = [](const Tensors& outputs, const Tensors& /*targets*/) {
      return outputs[0].square().mean();
    };
    for (int run = 0; run < 4; ++run) script.forward({batch_of(world)});
    Pipeline pipeline(split(script_layers(script), {"c"}), "ZB-H1", 2, mesh["pp"], mean_square);
    fully_shard(pipeline.layers(), mesh["dp"]);
    for (int step = 0; step < 5; ++step) {
      const at::Tensor x = random({16, kWidth}, step);
      pipeline.step({.inputs = {x.chunk(2)[mesh["dp"].rank()]}}, {.loss = StepOptions::Loss::SampleMean});
      for (const at::Tensor& part : x.chunk(4)) (plain.forward({part}).toTensor().square().mean() / 4).backward();
      expect_gradients(pipeline.parameters(), parameters(plain), mesh["pp"], 1e-4);
      descend(pipeline.parameters());
      descend(parameters(plain));
    }
  });
}

TEST(ScriptLayers, TakeAGradientPenaltyInBfloat16UnderFsdp) {
  on_ranks(2, [](const Group& world) {
    const auto make = [] { return script_of("  return self.b.forward(self.a.forward(x)) * x"); };
    const Layers plain = {Layer("", make())};
    const Layers layers = script_layers(make());
    const auto sharded = fully_shard(layers, world, {.compute_dtype = at::kBFloat16});
    for (const Layers& model : {plain, layers}) {
      const at::Tensor x = random({64, kWidth}, world.rank()).requires_grad_();
      torch::autograd::grad({forward(model, {x})[0].sum()}, {x}, {}, true, true)[0].square().mean().backward();
    }
    reduce_by_hand(parameters(plain), world);
    expect_gradients(sharded.parameters(), parameters(plain), 0.05);
    EXPECT_EQ(sharded.full_state().at("b.variance").scalar_type(), at::kFloat);
  });
}

TEST(ScriptLayers, ResumeFromACheckpointOfDdp) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    const torch::jit::Module trained = chain_script();
    DataParallel model(trained, world);
    model({batch_of(world)}).toTensor().square().mean().backward();
    torch::optim::SGD(model->parameters(), 0.1).step();
    save_checkpoint(State().add(trained), folder / "ddp", world);

    const Layers layers = script_layers(chain_script());
    const auto sharded = fully_shard(layers, world);
    load_checkpoint(State().add(layers), folder / "ddp", world);
    expect_values(sharded.parameters(), model.parameters(), 0);
    EXPECT_TRUE(sharded.full_state().at("c.mean").equal(model->named_buffers()["c.mean"]));
  });
}

TEST(ScriptDataParallel, TakesKeywordsAndReturnsFloat32UnderAutocast) {
  on_ranks(2, [](const Group& world) {
    const auto make = [] { return script_of("  return {'y': [self.a.forward(x) * scale]}", "x, scale: float = 1.0"); };
    DataParallel model(ScriptModule(make()), world, {.compute_dtype = at::kBFloat16});
    torch::jit::Module plain = make();
    const auto loss = [](const c10::IValue& result) {
      const at::Tensor y = result.toGenericDict().at("y").toTensorVector()[0];
      EXPECT_EQ(y.scalar_type(), at::kFloat);
      return (y * random(y.sizes(), 9)).sum();
    };
    const at::Tensor x = random({32, kWidth}, world.rank());
    loss(model({x}, {{"scale", 3.0}})).backward();
    loss(plain.forward({x, 3.0})).backward();
    reduce_by_hand(parameters(plain), world);
    expect_gradients(model.parameters(), parameters(plain), 0.03);
  });
}

TEST(ScriptModule, HasSynchronisedBatchNormInEveryStep) {
  on_ranks(2, [](const Group& world) {
    for (const std::string_view layout : {"wrapper", "direct", "fsdp"}) {
      SCOPED_TRACE(layout);
      torch::jit::Module script = chain_script();
      torch::jit::Module plain = chain_script();
      for (int run = 0; run < 4; ++run) {
        for (torch::jit::Module one : {script, plain}) one.forward({random({8, kWidth}, run).requires_grad_()});
      }
      const Layers layers = script_layers(script);
      std::optional<DataParallel<torch::jit::Module>> ddp;
      if (layout == "fsdp") {
        sync_batch_norm(layers, world);
        fully_shard(layers, world);
      } else {
        sync_batch_norm(script, world);
        ddp.emplace(script, world);
      }
      for (int step = 0; step < 5; ++step) {
        const at::Tensor x = random({8, kWidth}, step).requires_grad_();
        const at::Tensor half = x.chunk(2)[world.rank()];
        const c10::IValue y = !ddp                 ? forward(layers, {half})[0]
                              : layout == "direct" ? script.forward({half})
                                                   : (*ddp)({half});
        y.toTensor().square().mean().backward();
        plain.forward({x}).toTensor().square().mean().backward();
        expect_gradients(parameters(script), parameters(plain), 1e-4);
        descend(parameters(script));
        descend(parameters(plain));
      }
      EXPECT_TRUE(close(ModelRef(script).tensors().at("d.variance"), ModelRef(plain).tensors().at("d.variance")));
    }

    torch::jit::Module bare("BatchNorm1d");
    bare.register_parameter("weight", at::ones({kWidth}).requires_grad_(), /*is_buffer=*/false);
    torch::jit::Module script = chain_script();
    script.register_module("bare", bare);
    EXPECT_THAT([&] { sync_batch_norm(script_layers(script), world); }, throws("'bare'", "track_running_stats"));
  });
}

TEST(ScriptModule, IsTracedThroughALoopThatCannotBeCut) {
  const std::string loop = "  for i in range(x.dim() - 1):\n    x = self.b.forward(self.a.forward(x))\n  return x";
  const at::Tensor x = random({4, kWidth}, 0);
  const Layers layers = trace_layers(script_of(loop), {x}, {"a", "b"});
  EXPECT_TRUE(close(forward(layers, {x})[0], script_of(loop).forward({x}).toTensor()));
}

}  // namespace
}  // namespace braid::test
