#include <braid/comm/mesh.h>
#include <braid/optim/muon.h>

#include "nn/parameter_state.h"
#include "optim/matrix_exchange.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <mutex>
#include <random>

namespace braid::test {
namespace {

/// One step of Muon on a matrix, in ATen's own bfloat16 products.
void plain_muon_step(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& mean,
                     const MuonOptions& options) {
  mean.lerp_(gradient, 1 - options.momentum);
  const bool is_tall = weight.size(0) > weight.size(1);
  at::Tensor x = (options.nesterov ? gradient.lerp(mean, options.momentum) : mean).to(at::kBFloat16);
  x = (is_tall ? x.t() : x) / x.norm().clamp_min(options.eps);
  const auto [a, b, c] = options.ns_coefficients;
  for (int step = 0; step < options.ns_steps; ++step) {
    const at::Tensor gram = x.mm(x.t());
    x = at::addmm(x, at::addmm(gram, gram, gram, b, c), x, a);
  }
  const auto rows = static_cast<double>(weight.size(0));
  const auto columns = static_cast<double>(weight.size(1));
  const double factor = options.adjust_lr == AdjustLr::Original ? std::sqrt(std::max(1.0, rows / columns))
                                                                : 0.2 * std::sqrt(std::max(rows, columns));
  weight.mul_(1 - (options.lr * options.weight_decay)).sub_(is_tall ? x.t() : x, options.lr * factor);
}

/// `whole`, cut as evenly as may be along one dimension for each group.
Parameter sharded(const at::Tensor& whole, const std::string& name,
                  const std::vector<std::pair<Group, int64_t>>& cuts) {
  Parameter parameter(whole.clone(), name);
  for (const auto& [group, dim] : cuts) {
    detail::add_placement(parameter, {.group = group, .sharded = dim >= 0});
    if (dim < 0) continue;
    const int64_t length = parameter.local().size(dim);
    const int64_t start = length * group.rank() / group.size();
    const int64_t end = length * (group.rank() + 1) / group.size();
    detail::keep_box(parameter, parameter.local().slice(dim, start, end).clone(), dim, start);
  }
  return parameter;
}

TEST(Muon, FollowsTheFormulaForMatricesAndStacks) {
  for (const MuonOptions& options :
       {MuonOptions{.lr = 0.1},
        {.lr = 0.1, .momentum = 0.5, .nesterov = false, .ns_steps = 3, .adjust_lr = AdjustLr::MatchRmsAdamW}}) {
    for (const std::vector<int64_t>& shape : {std::vector<int64_t>{24, 9}, {9, 24}, {3, 1, 7}, {2, 12, 12}}) {
      const Parameter parameter(0.01 * random(shape, 0), "weight");
      const at::Tensor plain = parameter.local().clone().view({-1, shape[shape.size() - 2], shape.back()});
      const at::Tensor mean = at::zeros_like(plain);
      Muon muon({parameter}, Group(), options);
      for (int step = 1; step <= 3; ++step) {
        parameter.local().mutable_grad() = random(shape, step);
        muon.step(/*gradient_scale=*/1.0 / step);
        for (int64_t i = 0; i < plain.size(0); ++i)
          plain_muon_step(plain[i], parameter.local().grad().view_as(plain)[i] / step, mean[i], options);
      }
      EXPECT_TRUE(close(muon.slots()[0].state.at("momentum_buffer"), mean.view(shape)));
      // bfloat16 has a relative step of 0.008, and the iterations magnify one rounding that falls the other way.
      EXPECT_TRUE(close(parameter.local(), plain.view(shape), 1e-2));
    }
  }
}

TEST(Muon, GivesTheBitsOfOneProcessHoweverTheMatricesAreCut) {
  on_ranks(12, [](const Group& world) {
    const Mesh mesh(world, {{"a", 2}, {"b", 3}, {"c", 2}});
    std::mt19937 draw(0);
    Parameters own;
    Parameters whole;
    for (int index = 0; index < 24; ++index) {
      std::vector<int64_t> shape(2 + (draw() % 2));
      for (int64_t& size : shape) size = 1 + static_cast<int64_t>(draw() % 9);
      std::vector<std::pair<Group, int64_t>> cuts;
      for (const char* axis : {"a", "b", "c"})
        cuts.emplace_back(mesh[axis], static_cast<int64_t>(draw() % (shape.size() + 1)) - 1);
      own.push_back(sharded(random(shape, index), fmt::to_string(index), cuts));
      whole.emplace_back(random(shape, index), "whole");
    }
    Muon distributed(own, world, {.lr = 0.1});
    Muon alone(whole, Group(), {.lr = 0.1});
    for (size_t step = 1; step <= 2; ++step) {
      // Some parameters miss a step.
      for (size_t i = step; i < own.size(); ++i) {
        whole[i].local().mutable_grad() = random(whole[i].shape(), (100 * step) + i);
        own[i].local().mutable_grad() = own[i].box_in(whole[i].local().grad());
      }
      for (Muon* muon : {&distributed, &alone}) {
        muon->step();
        muon->zero_grad();
      }
    }
    for (size_t i = 0; i < own.size(); ++i) EXPECT_TRUE(own[i].local().equal(own[i].box_in(whole[i].local()))) << i;
  });
}

TEST(Muon, ChangesNothingUntilTheStepIsFinished) {
  const Parameter parameter(at::ones({2, 3}), "weight");
  Muon muon({parameter}, Group(), {});
  parameter.local().mutable_grad() = at::eye(2, 3);
  muon.prepare_step();
  EXPECT_TRUE(parameter.local().equal(at::ones({2, 3})));
  EXPECT_EQ(muon.slots()[0].state.at("momentum_buffer").count_nonzero().item<int>() + muon.slots()[0].steps, 0);
  muon.finish_step();
  EXPECT_LT(parameter.local()[0][0].item<float>(), parameter.local()[0][1].item<float>());
  EXPECT_THAT([&] { muon.finish_step(); }, throws("prepare_step"));
}

TEST(MatrixExchange, GivesEachMatrixToOneRankAndEachRankAsMuchWork) {
  std::mutex mutex;
  std::vector<int64_t> work(6);
  on_ranks(6, [&](const Group& world) {
    const Mesh mesh(world, {{"replicate", 2}, {"shard", 3}});
    Parameters parameters;
    Tensors boxes;
    for (int index = 0; index < 18; ++index) {
      const at::Tensor whole = at::full({index < 6 ? 8 : 4, 5}, index, at::kFloat);
      parameters.push_back(sharded(whole, fmt::to_string(index), {{mesh["replicate"], -1}, {mesh["shard"], 0}}));
      boxes.push_back(parameters.back().local().to(at::kBFloat16));
    }
    const auto elements = [](int64_t rows, int64_t columns) { return static_cast<double>(rows * columns); };
    detail::MatrixExchange(parameters, world, elements, /*round_elements=*/30)
        .apply(boxes, [&](const at::Tensor& matrix) {
          const std::scoped_lock lock(mutex);
          work[world.rank()] += matrix.numel();
          return matrix + 1;
        });
    for (int index = 0; index < 18; ++index) EXPECT_TRUE(boxes[index].eq(index + 1).all().item<bool>());
  });
  EXPECT_THAT(work, ::testing::Each(80));
}

TEST(Muon, RefusesWhatItCannotOrthogonalise) {
  EXPECT_THAT([] { Muon({Parameter(at::zeros({3}), "bias")}, Group(), {}); }, throws("'bias'", "AdamW"));
  EXPECT_THAT([] { Muon({}, Group(), {.momentum = 1}); }, throws("momentum", "below 1"));
  on_ranks(2, [](const Group& world) {
    const Parameter parameter = sharded(at::zeros({4, 4}), "weight", {{world, 0}});
    EXPECT_THAT([&] { Muon({parameter}, Group(), {}); }, throws("'weight'", "the group of all ranks"));
    EXPECT_THAT([&] { Muon({parameter, parameter}, world, {}); }, throws("two parameters are named 'weight'"));
    EXPECT_THAT([&] { Muon(Parameters(world.rank(), parameter), world, {}); }, throws("8 elements", "every rank"));
  });
}

}  // namespace
}  // namespace braid::test
