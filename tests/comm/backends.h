#pragma once

#include "tests/support/ranks.h"

#include <gtest/gtest.h>

#include <string>

namespace braid::test {

/// A suite that runs on each backend: derive from this, and instantiate with `BRAID_ON_EACH_BACKEND`.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  static void on(int size, const std::function<void(Group world)>& body, double timeout = 60) {
    on_ranks(size, body, GetParam(), std::chrono::duration<double>(timeout));
  }
};

}  // namespace braid::test

#define BRAID_ON_EACH_BACKEND(suite)                                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(braid::Backend::Shm, braid::Backend::Gloo), \
                           [](const auto& test) { return std::string(braid::to_string(test.param)); })
