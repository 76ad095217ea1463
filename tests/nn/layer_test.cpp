#include "nn/parameter_state.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"

#include <random>

namespace braid::test {
namespace {

Parameter initialized(at::IntArrayRef shape, const std::string& name, uint64_t seed, const Init& init = {.std = 1}) {
  const Parameter parameter(shape, init);
  parameter.set_name(name);
  parameter.initialize(seed);
  return parameter;
}

TEST(Parameter, AnyBoxStartsAsThatPartOfTheWhole) {
  std::mt19937 draws(1);
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(0, most)(draws); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int64_t> shape(1 + up_to(2));
    for (int64_t& size : shape) size = 1 + up_to(6);
    at::Tensor expected = initialized(shape, "w", trial).tensor();

    const Parameter parameter(shape, {.std = 1});
    parameter.set_name("w");
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      const int64_t start = up_to(shape[dim]);
      expected = expected.narrow(dim, start, up_to(shape[dim] - start));
      detail::keep_box(parameter, at::empty(expected.sizes()), dim, start);
    }
    parameter.initialize(trial);
    ASSERT_TRUE(parameter.local().equal(expected)) << "trial " << trial;
  }
}

TEST(Parameter, ValuesFollowTheDistributionAndDifferByNameAndSeed) {
  const at::Tensor values = initialized({200, 200}, "w", 0, {.mean = 3, .std = 0.5}).tensor();
  EXPECT_NEAR(values.mean().item<double>(), 3, 0.01);
  EXPECT_NEAR(values.std().item<double>(), 0.5, 0.01);
  EXPECT_LE(initialized({200, 200}, "w", 0, {.std = 0.5, .cut = 2}).tensor().abs().max().item<double>(), 1);
  EXPECT_FALSE(initialized({4}, "w", 0).tensor().equal(initialized({4}, "v", 0).tensor()));
  EXPECT_FALSE(initialized({4}, "w", 0).tensor().equal(initialized({4}, "w", 1).tensor()));
}

TEST(Parameter, RefusesAValueOfAnotherShape) {
  EXPECT_THAT([] { initialized({2, 3}, "w", 0).assign(at::zeros({3, 2})); }, throws("'w'", "[2, 3]", "[3, 2]"));
}

TEST(Layer, ADeferredLayerIsTheSameWhicheverOthersAreBuilt) {
  const auto weight = [](const std::string& name) {
    return Layer::deferred(name, [] { return torch::nn::Linear(3, 3); }).parameters()[0].tensor();
  };
  torch::manual_seed(7);
  const at::Tensor first = weight("a");
  const at::Tensor second = weight("b");
  torch::manual_seed(7);
  EXPECT_TRUE(weight("b").equal(second));
  EXPECT_FALSE(first.equal(second));
}

TEST(Layer, RefusesToRunWithoutValues) {
  const auto module = std::make_shared<torch::nn::Module>();
  module->register_parameter("scale", Parameter({1}, {.mean = 2}).tensor());
  const Layer layer("gain", {module, [](Tensors inputs) { return inputs; }});
  EXPECT_THAT([&] { layer({}); }, throws("'gain.scale'", "initialize"));
}

TEST(Layer, RefusesInputsThatItsModuleDoesNotTake) {
  const Layer layer("mlp", Mlp(2, 3));
  EXPECT_THAT([&] { layer({at::ones({2}), at::ones({2})}); }, throws("does not take 2 tensors"));
}

TEST(Layer, NamedValuesPassOverLayers) {
  const Layers layers = {
      Layer("a", {nullptr, [](Tensors x) { return Tensors{x[0] + 1, x[0]}; }}).write("skip"),
      Layer("b", {nullptr, [](Tensors x) { return Tensors{x[0] * 10}; }}),
      Layer("c", {nullptr, [](Tensors x) { return Tensors{x[0] + x[1] + x[2]}; }}).read("skip").read("offset")};
  NamedTensors named = {{"offset", at::tensor(100)}};
  EXPECT_EQ(forward(layers, {at::tensor(2)}, named)[0].item<int>(), 132);
  EXPECT_THAT([&] { forward(layers, {at::tensor(2)}); }, throws("layer 'c' reads 'offset'"));
}

}  // namespace
}  // namespace braid::test
