#pragma once

#include "tests/helpers/ranks.h"

#include <gtest/gtest.h>

#include <string>

namespace braid::test {

/// A suite that runs on each backend: derive from this, and instantiate with `BRAID_ON_EACH_BACKEND`. Auto stands for
/// both at once, with the even ranks on one host and the odd ones on another. Nccl stands for the same in a job that
/// starts up and connects as a large one does.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  static void on(int size, const std::function<void(Group world)>& body, double timeout = 60) {
    const bool is_large = GetParam() == Backend::Nccl;
    Cluster cluster{std::vector<int>(size), is_large ? Backend::Auto : GetParam(),
                    std::chrono::duration<double>(timeout)};
    for (int rank = 0; rank < size && cluster.backend == Backend::Auto; ++rank) cluster.hosts[rank] = rank % 2;
    if (is_large) cluster.prepare = [](detail::Session& session) { session.most_eager_ranks = 1; };
    on_cluster(cluster, body);
  }
};

inline std::string backend_name(const ::testing::TestParamInfo<Backend>& test) {
  if (test.param == Backend::Nccl) return "lazily";
  return std::string(test.param == Backend::Auto ? "two_hosts" : to_string(test.param));
}

}  // namespace braid::test

#define BRAID_ON_EACH_BACKEND(suite)                                                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(Backend::Shm, Backend::Gloo, Backend::Auto, Backend::Nccl), \
                           backend_name)
