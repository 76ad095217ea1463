#include "tests/models/routed_fixture.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <numeric>

namespace braid::test {
namespace {

constexpr int64_t kDim = 6;
const Routing kSoftmax{.experts = 5, .active = 2, .balance_loss = 0.3};
const Routing kGrouped = kOddSharedMixture.experts->routing;

Router make_router(const Routing& routing, const std::string& name = "gate") {
  Router router(kDim, routing, name);
  Parameter(router->weight).assign(random({routing.experts, kDim}, 1));
  if (routing.has_bias) router->e_score_correction_bias.copy_(0.2 * random({routing.experts}, 2));
  return router;
}

std::vector<int64_t> best_first(const std::vector<double>& values) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int64_t index) { return values[index]; });
  return order;
}

/// One token's experts, best first.
std::vector<int64_t> choose(const Router& router, const at::Tensor& scores) {
  const Routing& routing = router->routing();
  const at::Tensor biased = (routing.has_bias ? scores + router->e_score_correction_bias : scores).to(at::kDouble);
  std::vector<double> ranks;
  for (const at::Tensor& group : biased.chunk(routing.groups))
    ranks.push_back(std::get<0>(group.sort()).slice(0, -2).sum().item<double>());
  std::vector<int64_t> groups = best_first(ranks);
  groups.resize(routing.active_groups);
  const auto* const first = biased.const_data_ptr<double>();
  std::vector<int64_t> experts = best_first({first, first + routing.experts});
  std::erase_if(experts,
                [&](int64_t e) { return std::ranges::count(groups, e * routing.groups / routing.experts) == 0; });
  experts.resize(routing.active);
  return experts;
}

/// The router's results for one sequence without padding, a token at a time.
struct Expected {
  Expected(const Router& router, const at::Tensor& sequence) : counts(at::zeros({router->routing().experts})) {
    const Routing& routing = router->routing();
    const at::Tensor logits = sequence.mm(router->weight.t());
    const at::Tensor scores = routing.scores == Routing::Scores::Softmax ? logits.softmax(1) : logits.sigmoid();
    for (const at::Tensor& token : scores.unbind()) {
      choices.push_back(at::tensor(choose(router, token.detach())));
      const at::Tensor own = token.index({choices.back()});
      weights.push_back(routing.scale * (routing.normalize ? own / own.sum() : own));
      counts += choices.back().bincount({}, routing.experts);
    }
    balance = routing.experts * (counts / sequence.size(0) * (scores / scores.sum(1, true)).mean(0)).sum();
  }

  Tensors choices;
  Tensors weights;
  at::Tensor counts;
  at::Tensor balance;
};

TEST(Router, ItsChoicesWeightsAndBalanceLossAreThoseOfEachSequenceWithoutItsPadding) {
  const std::vector<int64_t> lengths = {9, 4, 0, 7};
  const std::vector<int64_t> trained = {2, 4, 0, 0};
  const at::Tensor mask = at::arange(9) < at::tensor(lengths).unsqueeze(1);
  const at::Tensor targets = (at::arange(9) >= at::tensor(trained).unsqueeze(1)) * ops::kIgnoreIndex;
  for (const Routing& routing :
       {kSoftmax, kGrouped, {.experts = 3, .active = 3, .normalize = false, .balance_loss = 1}}) {
    for (const bool has_targets : {false, true}) {
      const Router router = make_router(routing);
      const at::Tensor input = random({4, 9, kDim}, 3).requires_grad_();
      const at::Tensor factors = random({4, 9, routing.active}, 4) * mask.unsqueeze(2);
      const RoutingLog log;
      const Routes routes = router->forward(input, {mask, has_targets ? targets : at::Tensor()});
      const at::Tensor choices = routes.choices.view({4, 9, -1});
      EXPECT_TRUE(choices.index({~mask}).eq(-1).all().item<bool>());

      at::Tensor counts = at::zeros({routing.experts});
      at::Tensor balance = at::zeros({});
      at::Tensor weighed = at::zeros({});
      for (const int row : {0, 1, 3}) {
        const Expected expected(router, input[row].slice(0, 0, lengths[row]));
        EXPECT_TRUE(choices[row].slice(0, 0, lengths[row]).equal(at::stack(expected.choices)));
        counts += expected.counts;
        balance = balance + (expected.balance * (has_targets ? trained[row] : 1));
        weighed = weighed + (at::stack(expected.weights) * factors[row].slice(0, 0, lengths[row])).sum();
      }
      const at::Tensor term = routing.balance_loss * balance / (has_targets ? 1 : 4);
      EXPECT_TRUE(close(routes.balance_loss, term));
      EXPECT_TRUE(log.routers().at("gate").counts().equal(counts.to(at::kDouble)));
      EXPECT_NEAR(log.routers().at("gate").balance_loss().item<double>(),
                  balance.item<double>() / (has_targets ? 6 : 3), 1e-5);

      const at::Tensor ours = (routes.weights * factors.flatten(0, 1)).sum();
      EXPECT_TRUE(close(ours, weighed));
      const Tensors actual = torch::autograd::grad({ours + routes.balance_loss}, {input, router->weight});
      const Tensors wanted = torch::autograd::grad({weighed + term}, {input, router->weight});
      for (const int i : {0, 1}) EXPECT_TRUE(close(actual[i], wanted[i]));
    }
  }
}

TEST(Router, ItComputesInFloat32FromBfloat16AndUnderAutocast) {
  const Router router = make_router(kGrouped);
  const at::Tensor input = random({2, 50, kDim}, 3).to(at::kBFloat16);
  router->weight.set_data(router->weight.detach().to(at::kBFloat16).to(at::kFloat));
  const at::Tensor expected = router->forward(input.to(at::kFloat)).weights;
  {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const auto restore = c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
    EXPECT_TRUE(router->forward(input).weights.equal(expected));
  }
  router->weight.set_data(router->weight.detach().to(at::kBFloat16));
  EXPECT_TRUE(router->forward(input).weights.equal(expected));
}

TEST(Router, HugeLogitsGiveFiniteGradients) {
  for (const Routing& routing : {kSoftmax, kGrouped}) {
    const Router router = make_router(routing);
    const at::Tensor input = at::cat({random({1, 50, kDim}, 3) * 300, at::full({1, 1, kDim}, -1e3)}, 1);
    router->weight.detach().abs_();
    const Routes routes = router->forward(input);
    (routes.weights.square().sum() + routes.balance_loss).backward();
    EXPECT_TRUE(router->weight.grad().isfinite().all().item<bool>());
  }
}

TEST(Router, ItsBitsDoNotDependOnTheNumberOfThreads) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  for (const Routing& routing : {kSoftmax, kGrouped}) {
    const Router router = make_router(routing);
    const at::Tensor input = random({1, 9001, kDim}, 3).requires_grad_();
    Tensors results;
    for (const int threads : {1, 3}) {
      at::set_num_threads(threads);
      const Routes routes = router->forward(input);
      const at::Tensor gradient =
          torch::autograd::grad({routes.weights.square().sum() + routes.balance_loss}, {input})[0];
      results.push_back(at::cat({routes.weights.flatten(), gradient.flatten()}));
    }
    EXPECT_TRUE(results[0].equal(results[1]));
  }
}

TEST(Router, JitterIsUniformAndFollowsTheSamplesKeys) {
  const Routing routing{.experts = 4, .active = 1, .jitter = 0.25};
  Router router = make_router(routing);
  const auto noise = [](const Router& of, int64_t first, int64_t count) {
    return of->forward(at::ones({count, 500, kDim}), {.sample_keys = sample_keys(1, first, count)}).tokens;
  };
  const at::Tensor all = noise(router, 0, 4);
  EXPECT_LE((all - 1).abs().max().item<double>(), 0.25);
  EXPECT_LT((all.histc(4, 0.75, 1.25) / all.numel() - 0.25).abs().max().item<double>(), 0.02);
  EXPECT_TRUE(noise(router, 2, 2).equal(all.slice(0, 1000)));
  EXPECT_FALSE(noise(router, 2, 2).equal(all.slice(0, 0, 1000)));
  EXPECT_FALSE(noise(make_router(routing, "other"), 0, 4).equal(all));
  EXPECT_THAT([&] { router->forward(at::ones({2, 3, kDim})); }, throws("jitter", "sample_keys"));
  router->eval();
  EXPECT_TRUE(noise(router, 0, 1).eq(1).all().item<bool>());
}

TEST(RoutingLog, ItLeavesOutEvaluationAndMovesEachBiasTowardsTheMeanOfAllRanks) {
  on_ranks(2, [](const Group& world) {
    Router router(4, Routing{.experts = 4, .active = 1, .has_bias = true}, "gate");
    Parameter(router->weight).assign(at::eye(4));
    // Together the experts have 5, 2, 1 and 0 tokens.
    const at::Tensor wanted = world.rank() == 0 ? at::tensor({0, 0, 0, 0, 2}) : at::tensor({0, 1, 1});
    const at::Tensor input = at::eye(4).index({wanted.unsqueeze(0)});
    RoutingLog log;
    router->forward(input);
    {
      const at::NoGradGuard no_grad;
      router->forward(input);
    }
    router->eval();
    router->forward(input);
    log.sum_over(world);
    log.update_biases(0.5);
    EXPECT_TRUE(log.routers().at("gate").counts().equal(at::tensor({5.0, 2.0, 1.0, 0.0}, at::kDouble)));
    EXPECT_TRUE(router->e_score_correction_bias.equal(at::tensor({-0.5F, 0.0F, 0.5F, 0.5F})));
  });
}

TEST(Router, ImpossibleSettingsAndInputsAreRefusedWithTheirNumbers) {
  const auto make = [](const Routing& routing) { return [routing] { make_router(routing); }; };
  EXPECT_THAT(make({.experts = 4, .active = 5}), throws("router 'gate'", "from 1 to 4", "5"));
  EXPECT_THAT(make({.experts = 6, .active = 2, .groups = 4}), throws("6 experts", "4 equal groups"));
  EXPECT_THAT(make({.experts = 8, .active = 5, .groups = 4, .active_groups = 2}), throws("2 x 2 = 4", "to 3"));
  EXPECT_THAT(make({.experts = 4, .active = 1, .groups = 4}), throws("2 best experts"));
  EXPECT_THAT(make({.experts = 4, .active = 1, .balance_loss = NAN}), throws("balance_loss"));
  const at::Tensor input = at::ones({2, 3, kDim});
  EXPECT_THAT([&] { make_router(kSoftmax)->forward(input[0]); }, throws("[batch, seq, 6]", "[3, 6]"));
  EXPECT_THAT([&] { make_router(kSoftmax)->forward(input, {at::ones({2, 4}, at::kBool)}); },
              throws("token mask", "[2, 3]"));
  const RoutingLog log;
  make_router(kGrouped)->forward(input);
  EXPECT_THAT([&] { make_router(kGrouped)->forward(input); }, throws("two routers are named 'gate'"));

  DecoderConfig config = kOddSharedMixture;
  config.experts->routed_blocks.pop_back();
  EXPECT_THAT([&] { config.resolved(); }, throws("routed_blocks", "3 layers", "has 2"));
}

}  // namespace
}  // namespace braid::test
