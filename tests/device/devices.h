#pragma once

#include "tests/helpers/ranks.h"
#include "tests/train/job_folder.h"

#include <gtest/gtest.h>

namespace braid::test {

/// The fixture of the tests that run both on the mock and on GPUs. A program links one of the two definitions.
class Device : public ::testing::Test {
 protected:
  void SetUp() override;

  /// Runs `body` on ranks that take the devices in turn. With `Auto`, ranks that have a device each use NCCL. With
  /// `Shm` or `Gloo` they copy through the host. On the mock, a race or a deadlock throws.
  static void on_devices(int64_t ranks, const std::function<void(Group)>& body, Backend backend = Backend::Auto);

  /// Expects two steps of the job with these `options` to have the gradients of one process on the CPU.
  static void expect_plain_steps(const std::string& options, const char* model = JobFolder::kLlama,
                                 Backend backend = Backend::Auto);
};

}  // namespace braid::test
