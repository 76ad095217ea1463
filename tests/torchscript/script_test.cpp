// TorchScript modules that C++ defines. tests/python/test_torchscript.py has those that Python exports.

#include <braid/checkpoint/checkpoint.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/sync_batch_norm.h>
#include <braid/nn/gather.h>
#include <braid/nn/precision.h>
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

std::vector<std::string> default_layers_of(const std::string& body) {
  std::vector<std::string> names;
  for (const Layer& layer : script_layers(script_of(body))) names.push_back(layer.name());
  return names;
}

TEST(ScriptLayers, FollowViewsThroughContainers) {
  const auto around_cut = [](const std::string& before, const std::string& after) {
    return fmt::format("  y = self.a.forward(x)\n  {}\n  z = self.b.forward(x)\n  {}", before, after);
  };
  for (const auto& [before, after] : std::vector<std::pair<std::string, std::string>>{
           {"p, q = y.chunk(2)", "y.mul_(2)\n  return p, z"},
           {"p = y.unbind()[1]", "p.mul_(2)\n  return y, z"},
           {"parts = y.split(1)", "y.mul_(2)\n  return parts, z"},
           {"parts = [y, y[0]]", "parts[0].mul_(2)\n  return parts[1], z"},
           {"parts = [x]\n  parts.append(y[0])", "y.mul_(2)\n  return parts, z"},
           {"parts = [x] + y.chunk(2)[1:]", "parts[1].mul_(2)\n  return y, z"},
           {"parts = y.chunk(2)", "torch._foreach_mul_(parts, 2)\n  return y, parts, z"},
           {"pair = (y[0], x)", "y.mul_(2)\n  return pair, z"},
           {"named = {'p': y[0]}", "y.mul_(2)\n  return named['p'], z"},
           {"p = y\n  for i in range(x.dim()):\n    p = p[0]", "y.mul_(2)\n  return p, z"}}) {
    const torch::jit::Module script = script_of(around_cut(before, after));
    EXPECT_THAT(([&] { script_layers(script, {"a", "b"}); }), throws("'b'", "another view")) << before;
  }
  for (const auto& [before, after] : std::vector<std::pair<std::string, std::string>>{
           {"p, q = y.chunk(2)", "z.mul_(2)\n  return p, y, z"},
           {"pair = (y, x)", "p, q = pair\n  p += z\n  return p, q"},
           {"p = torch.cat(y.chunk(2))", "y.mul_(2)\n  return p, y, z"},
           {"skips = [y]\n  p = skips[-1]", "skips.append(z.relu_())\n  return skips, p"}}) {
    EXPECT_EQ(default_layers_of(around_cut(before, after)).size(), 2) << before;
  }
}

TEST(ScriptLayers, AreNotCutWhereForwardTakesAGradient) {
  const auto taking = [](const std::string& gradient) {
    return fmt::format(
        "  pos = self.a.forward(x)\n  named = {{'pos': pos}}\n  e = (self.c.forward(self.b.forward(pos)) * pos).sum()\n"
        "  {}\n  assert f is not None\n  return self.d.forward(f)",
        gradient);
  };
  const std::string force = taking("f = torch.autograd.grad([e], [pos], create_graph=True)[0]");
  for (const std::string& body : {force, taking("f = torch.autograd.grad([e], [named['pos']])[0]"),
                                  taking("f = torch.autograd.grad([e], [self.a.weight])[0]"),
                                  taking("e.backward()\n  f = e"), taking("torch.autograd.backward([e])\n  f = e")}) {
    EXPECT_THAT(([&] { script_layers(script_of(body), {"a", "c"}); }), throws("'c'", "takes a gradient")) << body;
    EXPECT_THAT(default_layers_of(body), testing::ElementsAre("a", "d")) << body;
  }
  EXPECT_THAT(default_layers_of(taking("f = torch.autograd.grad([e], [e])[0]")).size(), 4);

  on_ranks(2, [&](const Group& world) {
    const Layers plain = {Layer("", script_of(force))};
    const Layers layers = script_layers(script_of(force));
    const auto sharded = fully_shard(layers, world);
    const at::Tensor x = random({16, kWidth}, world.rank());
    for (const Layers& model : {plain, layers}) (forward(model, {x})[0] * x).sum().backward();
    reduce_by_hand(parameters(plain), world);
    expect_gradients(sharded.parameters(), parameters(plain), 1e-4);
  });
}

TEST(ScriptModule, CarriesAGradientBetweenCallsInAnAttributeButNotInABuffer) {
  const auto cell = [](bool is_buffer, const std::string& suffix) {
    torch::jit::Module module("Cell");
    module.register_parameter("weight", random({kWidth}, 0).requires_grad_(), /*is_buffer=*/false);
    module.register_attribute("h", c10::TensorType::get(), at::zeros({kWidth}), /*is_param=*/false, is_buffer);
    module.define(fmt::format(
        "def forward(self, x):\n  h = torch.tanh(x + self.h * self.weight)\n  self.h = h{}\n  return h\n", suffix));
    return module;
  };
  const at::Tensor x = random({kWidth}, 1);
  EXPECT_THAT([&] { ScriptModule(cell(true, ""))->forward({x}); }, throws("buffer 'h'", ".detach()"));
  EXPECT_THAT([&] { Layer("", cell(true, ""))({x}); }, throws("buffer 'h'", "plain attribute"));
  const Layers cut = script_layers(
      script_of("  y = self.a.forward(x)\n  z = self.b.forward(y)\n  self.c.mean = y[0]\n  return z"), {"a", "b"});
  EXPECT_THAT([&] { forward(cut, {random({4, kWidth}, 0)}); }, throws("buffer 'mean'"));
  for (const bool is_buffer : {false, true}) {
    torch::jit::Module plain = cell(is_buffer, is_buffer ? ".detach()" : "");
    ScriptModule wrapped(cell(is_buffer, is_buffer ? ".detach()" : ""));
    at::Tensor loss = at::zeros({});
    for (int step = 0; step < 3; ++step)
      loss = loss + (plain.forward({x}).toTensor() + wrapped->forward({x}).toTensor()).sum();
    loss.backward();
    EXPECT_TRUE(close(wrapped->parameters()[0].grad(), plain.attr("weight").toTensor().grad()));
  }
}

TEST(ScriptLayers, KeepTheScriptsDtypesUnderAComputeDtype) {
  const auto make = [] {
    return script_of(
        "  positions = torch.arange(300).float()\n  y = self.b.forward(self.a.forward(x).float() * 1.001)\n"
        "  return y, positions + time, x",
        "x, time: float");
  };
  const Tensors inputs = {random({4, kWidth}, 0), at::full({}, 999.0)};
  Tensors results;
  for (const Layers& layers : {Layers{Layer("", make())}, script_layers(make())}) {
    set_precision(layers, {.compute_dtype = at::kBFloat16});
    const Tensors outputs = forward(layers, inputs);
    results.push_back(outputs[0]);
    EXPECT_TRUE(outputs[1].equal(at::arange(300).to(at::kFloat) + 999));
    EXPECT_EQ(outputs[2].scalar_type(), at::kBFloat16);
  }
  EXPECT_TRUE(results[0].equal(results[1]));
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
