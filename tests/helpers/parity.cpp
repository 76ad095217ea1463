#include "tests/helpers/parity.h"

#include "support/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace braid::test {
namespace {

void expect_none_missing(const Parameters& actual, const Parameters& reference, const Group& stages) {
  std::string names = "\n";
  for (const Parameter& parameter : actual) names += parameter.name() + "\n";
  const std::string held = fmt::to_string(fmt::join(stages.all_gather_text(names), ""));
  std::vector<std::string> missing;
  for (const Parameter& parameter : reference) {
    if (held.find("\n" + parameter.name() + "\n") == std::string::npos) missing.push_back(parameter.name());
  }
  EXPECT_TRUE(missing.empty()) << fmt::format("no rank has {}", fmt::join(missing, ", "));
}

void expect_namesakes(const Parameters& actual, const Parameters& reference, const Group& stages, double tolerance,
                      const std::function<at::Tensor(const Parameter&)>& box_of) {
  expect_none_missing(actual, reference, stages);
  for (const Parameter& parameter : actual) {
    const auto namesake = std::ranges::find(reference, parameter.name(), &Parameter::name);
    ASSERT_NE(namesake, reference.end()) << "the reference has no " << parameter.name();
    const at::Tensor whole = parameter.gather(box_of(parameter));
    const at::Tensor expected = box_of(*namesake);
    EXPECT_EQ(box_of(parameter).defined(), expected.defined()) << parameter.name();
    if (expected.defined()) {
      EXPECT_TRUE(close(whole, expected, tolerance)) << parameter.name();
    }
  }
}

}  // namespace

at::Tensor random(at::IntArrayRef shape, uint64_t seed) {
  return torch::randn(shape, at::make_generator<at::CPUGeneratorImpl>(seed));
}

void randomize(const torch::nn::Module& module, uint64_t seed) {
  const at::NoGradGuard no_grad;
  for (const auto& item : module.named_parameters()) {
    item.value().copy_(0.4 * random(item.value().sizes(), detail::random_key(seed, item.key())));
  }
}

::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance) {
  if (!actual.defined()) return ::testing::AssertionFailure() << "the tensor is undefined";
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure() << fmt::format("shape {} is not {}", actual.sizes().vec(),
                                                        expected.sizes().vec());
  }
  const at::NoGradGuard no_grad;
  const auto error = (actual.to(at::kDouble) - expected.to(at::kDouble)).norm().item<double>();
  const auto norm = expected.to(at::kDouble).norm().item<double>();
  if (error <= tolerance * norm) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " at a norm of " << norm;
}

void expect_gradients(const Parameters& actual, const Parameters& reference, double tolerance) {
  expect_gradients(actual, reference, Group(), tolerance);
}

void expect_gradients(const Parameters& actual, const Parameters& reference, const Group& stages, double tolerance) {
  expect_namesakes(actual, reference, stages, tolerance,
                   [](const Parameter& parameter) { return parameter.local().grad(); });
}

void expect_values(const Parameters& actual, const Parameters& reference, double tolerance) {
  expect_values(actual, reference, Group(), tolerance);
}

void expect_values(const Parameters& actual, const Parameters& reference, const Group& stages, double tolerance) {
  expect_namesakes(actual, reference, stages, tolerance, [](const Parameter& parameter) { return parameter.local(); });
}

void descend(const Parameters& parameters, double lr) {
  const at::NoGradGuard no_grad;
  for (const Parameter& parameter : parameters) {
    at::Tensor& gradient = parameter.local().mutable_grad();
    if (gradient.defined()) parameter.local().sub_(gradient, lr);
    gradient.reset();
  }
}

}  // namespace braid::test
