#include <braid/nn/device.h>

#include "tests/device/devices.h"
#include "tests/helpers/parity.h"

namespace braid::test {
namespace {

TEST_F(Device, ACollectiveMayMixItsTensorsWithTheCpus) {
  for (const Backend backend : {Backend::Auto, Backend::Gloo}) {
    on_devices(
        2,
        [](const Group& world) {
          const int peer = 1 - world.rank();
          const auto own = [&] { return at::full({3, 2}, world.rank() + 1.0, world.device()).t(); };
          const Tensors sums = {own(), own().cpu(), own().to(at::kBFloat16)};
          const at::Tensor gathered = at::empty({4, 3}, world.device());
          const Tensors received = {own(), own().cpu()};
          const Tensors sent = {own(), own().cpu()};
          Future::all({world.all_reduce(sums), world.all_gather(gathered, own())}).wait();
          for (const int sender : {0, 1})
            (sender == peer ? world.recv_batch(received, peer) : world.send_batch(sent, peer)).wait();
          for (const at::Tensor& sum : sums) EXPECT_TRUE(sum.eq(3).all().item<bool>());
          for (const at::Tensor& theirs : received) EXPECT_TRUE(theirs.eq(peer + 1).all().item<bool>());
          EXPECT_TRUE(gathered.cpu().equal(at::cat({at::ones({2, 3}), at::full({2, 3}, 2.0)})));
        },
        backend);
  }
}

TEST_F(Device, EveryReductionGivesTheCpusValues) {
  const at::Tensor all = random({3, 6}, 0);
  on_devices(3, [&](const Group& world) {
    for (const auto& [reduce, expected] : {std::pair(Reduce::Sum, all.sum(0)),
                                           {Reduce::Mean, all.mean(0)},
                                           {Reduce::Max, all.amax(0)},
                                           {Reduce::Min, all.amin(0)}}) {
      const at::Tensor own = all[world.rank()].to(world.device());
      const at::Tensor part = at::empty({2}, own.options());
      world.reduce_scatter(part, own, reduce).wait();
      world.all_reduce(own, reduce).wait();
      EXPECT_TRUE(close(own.cpu(), expected));
      EXPECT_TRUE(close(part.cpu(), expected.chunk(3)[world.rank()]));
    }
  });
}

TEST_F(Device, AnAllToAllMayBeUneven) {
  on_devices(2, [](const Group& world) {
    const bool first = world.rank() == 0;
    const at::Tensor output = at::empty({first ? 4 : 2}, world.device());
    world
        .all_to_all(output, (at::arange(3.0) + (10 * world.rank())).to(world.device()), {first ? 2 : 1, first ? 2 : 1},
                    {2, 1})
        .wait();
    EXPECT_TRUE(output.cpu().equal(first ? at::tensor({0.F, 1.F, 10.F, 11.F}) : at::tensor({2.F, 12.F})));
  });
}

TEST_F(Device, CollectivesWithARootGiveTheCpusValues) {
  const at::Tensor all = random({3, 4, 2}, 0);
  on_devices(3, [&](const Group& world) {
    const bool is_root = world.rank() == 1;
    const auto own = [&] { return all[world.rank()].to(world.device()); };
    const Tensors sums = {own(), own().t(), own().cpu()};
    const at::Tensor largest = own();
    const Tensors wholes = {at::zeros_like(all, world.device()), at::zeros_like(all, at::kDouble).to(world.device())};
    const at::Tensor part = at::empty({2, 4}, world.device()).t();
    Future::all({world.reduce(sums, 1, Reduce::Mean), world.reduce(largest, 1, Reduce::Max),
                 world.gather(is_root ? wholes : Tensors(), {own(), own().to(at::kDouble)}, 1)})
        .wait();
    world.scatter(part, wholes[0], 1).wait();
    const at::Tensor mean = is_root ? all.mean(0) : all[world.rank()];
    EXPECT_TRUE(close(sums[0].cpu(), mean));
    EXPECT_TRUE(close(sums[1].cpu(), mean.t()));
    EXPECT_TRUE(close(sums[2], mean));
    EXPECT_TRUE(largest.cpu().equal(is_root ? all.amax(0) : all[world.rank()]));
    EXPECT_TRUE(wholes[1].cpu().equal((is_root ? all : at::zeros_like(all)).to(at::kDouble)));
    EXPECT_TRUE(part.cpu().equal(all[world.rank()]));
  });
}

TEST_F(Device, AnAllGatherMayBeUneven) {
  const at::Tensor all = random({5, 3}, 0);
  const std::vector<int64_t> rows = {2, 0, 3};
  on_devices(3, [&](const Group& world) {
    const at::Tensor own = all.split_with_sizes(rows)[world.rank()].to(world.device());
    const Tensors wholes = {at::empty_like(all, own.options()), at::empty_like(all, own.options().dtype(at::kDouble))};
    world.all_gather_uneven(wholes, {own, own.to(at::kDouble)}, rows).wait();
    for (const at::Tensor& whole : wholes) EXPECT_TRUE(whole.cpu().to(at::kFloat).equal(all));
    const Tensors parts = world.all_gather_uneven(world.rank() == 1 ? at::empty({0}) : own);
    EXPECT_EQ(parts[2].device(), world.device());
    EXPECT_TRUE(parts[2].cpu().equal(all.slice(0, 2)));
  });
}

TEST_F(Device, CopyAsyncGoesThereAndBack) {
  on_devices(1, [](const Group& world) {
    const Tensors values = {random({3, 5}, 0).t(), at::arange(4).expand({2, 4}), at::zeros({0})};
    Tensors copies = values;
    copy_async(copies, world.device()).wait();
    for (at::Tensor& copy : copies) {
      EXPECT_EQ(copy.device(), world.device());
      copy = copy * 2;
    }
    copy_async(copies, at::kCPU).wait();
    for (size_t i = 0; i < values.size(); ++i) EXPECT_TRUE(copies[i].equal(values[i] * 2));
  });
}

}  // namespace
}  // namespace braid::test
