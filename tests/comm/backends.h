#pragma once

#include "tests/helpers/ranks.h"

#include <gtest/gtest.h>

#include <string>

namespace braid::test {

/// A suite that runs on each backend: derive from this, and instantiate with `BRAID_ON_EACH_BACKEND`. Auto stands for
/// both at once, with the even ranks on one host and the odd ones on another.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  static void on(int size, const std::function<void(Group world)>& body, double timeout = 60) {
    Cluster cluster{std::vector<int>(size), GetParam(), std::chrono::duration<double>(timeout)};
    for (int rank = 0; rank < size && GetParam() == Backend::Auto; ++rank) cluster.hosts[rank] = rank % 2;
    on_cluster(cluster, body);
  }
};

inline std::string backend_name(const ::testing::TestParamInfo<Backend>& test) {
  return std::string(test.param == Backend::Auto ? "two_hosts" : to_string(test.param));
}

}  // namespace braid::test

#define BRAID_ON_EACH_BACKEND(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(Backend::Shm, Backend::Gloo, Backend::Auto), backend_name)
