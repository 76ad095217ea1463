#include "tests/device/mock_devices.h"

#include "tests/device/devices.h"

namespace braid::test {
namespace {

// The autograd engine learns of devices only before its first backward.
struct WithMock : ::testing::Environment {
  void SetUp() override { mock::reset(); }
};
[[maybe_unused]] const auto* const kWithMock = ::testing::AddGlobalTestEnvironment(new WithMock);

}  // namespace

void on_mock(int64_t ranks, const std::function<void(Group)>& body, const mock::Options& options, Cluster cluster) {
  mock::reset(options);
  cluster.hosts = std::vector<int>(ranks);
  cluster.device = mock::kDevice;
  try {
    on_cluster(cluster, body);
  } catch (const std::exception& error) {
    if (std::string_view(error.what()).find("timed out") != std::string_view::npos) std::cerr << mock::report().stalls;
    if (mock::report().fault.empty()) throw;
  }
  if (const std::string fault = mock::report().fault; !fault.empty()) throw std::runtime_error(fault);
}

void Device::SetUp() {}

void Device::on_devices(int64_t ranks, const std::function<void(Group)>& body, Backend backend) {
  on_mock(ranks, body, {}, {.backend = backend});
}

}  // namespace braid::test
