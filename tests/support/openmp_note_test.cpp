#include "support/openmp_note.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

namespace braid::detail {
namespace {

// Threads stand in for the processes of several containers, since they too have one process id.
TEST(OpenMpNote, ProcessesWithOneIdNeverMeetEachOthersNote) {
  const std::filesystem::path note = fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid());
  ASSERT_TRUE(std::ofstream(note));  // A process was killed before it could fill its note.
  std::atomic<int> starting = 0;
  std::atomic<int> started = 0;
  const auto first_use = [&] {
    EXPECT_EQ(++starting, 1);
    EXPECT_FALSE(exists(note));
    EXPECT_TRUE(std::ofstream(note));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    --starting;
    ++started;
  };
  std::vector<std::jthread> processes(4);
  for (std::jthread& process : processes) process = std::jthread([&] { start_openmp(first_use); });
  processes.clear();
  EXPECT_EQ(started, 4);
  EXPECT_FALSE(exists(note));
}

}  // namespace
}  // namespace braid::detail
