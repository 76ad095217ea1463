#pragma once

#include "tests/helpers/ranks.h"
#include "tests/mock/mock.h"

namespace braid::test {

/// Runs `body` on fresh mock GPUs, with a rank on each. Throws a std::runtime_error for a race or a deadlock, and
/// otherwise the first error of a rank. `cluster` gives the settings other than its `hosts` and `device`.
void on_mock(int64_t ranks, const std::function<void(Group)>& body, const mock::Options& options = {},
             Cluster cluster = {});

}  // namespace braid::test
