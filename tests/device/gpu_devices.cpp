#include <braid/comm/gpus.h>

#include "tests/device/devices.h"

namespace braid::test {

void Device::SetUp() {
  if (gpu_count() == 0) GTEST_SKIP() << why_no_gpu();
}

void Device::on_devices(int64_t ranks, const std::function<void(Group)>& body, Backend backend) {
  on_cluster({.hosts = std::vector<int>(ranks), .backend = backend, .device = at::kCUDA}, body);
}

TEST_F(Device, RanksUseNcclIfTheyHaveAGpuEach) {
  on_devices(2, [](const Group& world) { EXPECT_EQ(world.backend(), gpu_count() > 1 ? Backend::Nccl : Backend::Shm); });
}

}  // namespace braid::test
