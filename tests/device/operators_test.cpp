#include <braid/nn/dropout.h>
#include <braid/ops/adamw.h>

#include "tests/device/devices.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"

namespace braid::test {
namespace {

TEST_F(Device, DropoutHasTheMaskOfTheCpu) {
  on_devices(1, [](const Group& world) {
    const Dropout dropout(0.3, "name");
    for (const at::Tensor& input : {random({5}, 1), random({5, 7}, 2), random({5, 3, 4, 6}, 3)}) {
      const at::Tensor keys = sample_keys(9, 100, 5);
      EXPECT_TRUE(close(dropout->forward(input.to(world.device()), keys).cpu(), dropout->forward(input, keys)));
    }
  });
}

TEST_F(Device, AdamWIsAnInPlaceOperatorToAutograd) {
  on_devices(1, [](const Group& world) {
    const at::Tensor weight = random({7}, 0).to(world.device()).requires_grad_();
    const Tensors moments = {at::zeros_like(weight), at::zeros_like(weight)};
    const at::Tensor loss = weight.square().sum();
    ops::adamw(weight, at::ones_like(weight), moments[0], moments[1], {.lr = 0.1, .step = 1});
    for (const at::Tensor& moment : moments) EXPECT_GT(moment._version(), at::zeros_like(weight)._version());
    EXPECT_THAT([&] { loss.backward(); }, throws<c10::Error>("modified by an inplace operation"));
  });
}

}  // namespace
}  // namespace braid::test
