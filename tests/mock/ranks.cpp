#include "tests/mock/ranks.h"

#include <iostream>

namespace braid::test {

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

}  // namespace braid::test
