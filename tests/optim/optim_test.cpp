#include <braid/comm/mesh.h>
#include <braid/optim/adamw.h>
#include <braid/optim/clip.h>

#include "nn/parameter_state.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {
namespace {

TEST(AdamW, EqualsLibTorchsWithDecayOnMatricesOnly) {
  const Parameters own = parameters(*MlpStack(2));
  const Parameters reference = parameters(*MlpStack(2));
  AdamW optimizer(own, {.weight_decay = 0.3});

  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const Parameter& parameter : reference) {
    auto options = torch::optim::AdamWOptions().betas({0.9, 0.95}).weight_decay(parameter.shape().size() > 1 ? 0.3 : 0);
    groups.emplace_back(Tensors{parameter.tensor()}, std::make_unique<torch::optim::AdamWOptions>(options));
  }
  torch::optim::AdamW peer(groups);

  for (int step = 1; step <= 5; ++step) {
    optimizer.options().lr = 0.02 * step;
    for (auto& group : peer.param_groups()) group.options().set_lr(0.02 * step);
    // Some parameters miss a step, and so count their own.
    for (size_t i = step % 3; i < own.size(); ++i) {
      own[i].local().mutable_grad() = random(own[i].shape(), (100 * step) + i);
      reference[i].local().mutable_grad() = own[i].local().grad() / step;
    }
    optimizer.step(/*gradient_scale=*/1.0 / step);
    optimizer.zero_grad();
    peer.step();
    peer.zero_grad();
    expect_values(own, reference);
  }
}

TEST(AdamW, RefusesBadOptions) {
  EXPECT_THAT([] { AdamW({}, {.beta2 = 1}); }, throws("betas", "below 1"));
  EXPECT_THAT([] { AdamW({}, {.lr = -1}); }, throws("lr", "0 or more"));
}

TEST(GradientNorm, CountsShardsEachAndReplicasOnce) {
  on_ranks(6, [](const Group& world) {
    const Mesh mesh(world, {{"replicate", 2}, {"shard", 3}});
    const Parameter parameter(at::zeros({3}));
    detail::add_placement(parameter, {.group = mesh["replicate"]});
    detail::add_placement(parameter, {.group = mesh["shard"], .sharded = true});
    detail::keep_box(parameter, at::zeros({1}), 0, mesh["shard"].rank());
    parameter.local().mutable_grad() = at::tensor({2.F, 3.F, 6.F}).narrow(0, mesh["shard"].rank(), 1);

    EXPECT_DOUBLE_EQ(clip_gradient_norm({parameter}, 10, world), 7);
    EXPECT_DOUBLE_EQ(clip_gradient_norm({parameter}, 2, world), 7);
    EXPECT_NEAR(gradient_norm({parameter}, world), 2, 1e-5);
  });
}

}  // namespace
}  // namespace braid::test
