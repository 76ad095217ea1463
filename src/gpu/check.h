#pragma once

// No kernel is used on a GPU before it has given the results of its plain form there. That holds for braid's own
// kernels, and for those of LibTorch's that braid calls below LibTorch's public interface. A kernel that fails is
// replaced by LibTorch's public operators for the rest of the process.

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string>

namespace braid::gpu {

/// The check of one kernel. It runs at most once for each GPU.
class Check {
 public:
  enum class Author : uint8_t { Braid, LibTorch };
  /// Throws if the kernel is wrong on the device.
  using Trial = void (*)(at::Device);

  Check(const char* name, Author author, Trial trial) : name_(name), author_(author), trial_(trial) {}

  /// Whether the kernel may be used on `device`. The first call runs the trial, for which the host waits, and warns if
  /// the trial fails. Inside the trial, the answer is yes.
  bool passes(at::Device device);

  /// As `passes`, but without a warning. Returns a sentence on why the kernel is not used, or nothing.
  std::string problem(at::Device device);

  /// Whether the calling thread is running this check's trial.
  bool is_running() const;

 private:
  struct Verdict {
    std::atomic<bool> is_known = false;
    std::mutex mutex;
    std::string problem;
  };

  std::string find_problem(at::Device device);

  const char* name_;
  Author author_;
  Trial trial_;
  std::array<Verdict, 128> verdicts_;  // By the GPU's index.
};

/// For a trial: throws unless no element of `found` is further from that of `expected` than `tolerance` times the
/// largest element of `expected`.
void expect_close(std::string_view what, const at::Tensor& found, const at::Tensor& expected, double tolerance);

/// For a trial: float32 normal numbers on the CPU that bfloat16 holds exactly. No global generator is drawn from.
at::Tensor trial_values(at::IntArrayRef shape, uint64_t seed);

}  // namespace braid::gpu
