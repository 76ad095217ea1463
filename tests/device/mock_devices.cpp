#include "tests/device/devices.h"
#include "tests/mock/ranks.h"

namespace braid::test {
namespace {

// The autograd engine learns of devices only before its first backward.
struct WithMock : ::testing::Environment {
  void SetUp() override { mock::reset(); }
};
[[maybe_unused]] const auto* const kWithMock = ::testing::AddGlobalTestEnvironment(new WithMock);

}  // namespace

void Device::SetUp() {}

void Device::on_devices(int64_t ranks, const std::function<void(Group)>& body, Backend backend) {
  on_mock(ranks, body, {}, {.backend = backend});
}

}  // namespace braid::test
