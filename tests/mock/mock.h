#pragma once

// A host of pretend GPUs, on which braid's mistakes with streams show as they would at worst on real ones.
//
// - A launch returns at once. Its kernel runs, on the CPU, when its stream has come to it.
// - A vector clock orders the kernels of each GPU. Two kernels that use the same memory, of which one writes, are
//   a race unless a wait orders them, however they happened to run.
// - Freed memory goes back to the pool of the stream that allocated it. It must be out of use by then, on that stream's
//   clock or on that of a stream for which it was recorded.
// - A kernel of NCCL's blocks its stream until those of its peers run too, and forever if their sizes differ.
// - The first launch of a kernel waits for an idle GPU, as CUDA's lazy loading may.
// - If hosts and streams wait for each other in a cycle, every waiting host throws an error that describes the cycle.
// - The host cannot read a GPU's memory, and a GPU's tensors do not mix with the CPU's.
//
// Linking the mock replaces the library's sources that know of CUDA. Rank r of a test's job gets GPU r.

#include <c10/core/DeviceType.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace braid::mock {

inline constexpr at::DeviceType kDevice = at::kPrivateUse1;
inline constexpr int kGpus = 8;

/// A GPU's streams are its default stream and two pools, of low and of high priority.
inline constexpr int kPoolStreams = 16;
inline constexpr int kStreams = 1 + (2 * kPoolStreams);

/// For each stream of a GPU, how many of its kernels are known to come before some moment.
using Clock = std::array<uint32_t, kStreams>;

struct Options {
  /// Whether every launch waits for an idle GPU, as any may in which the allocator frees memory.
  bool every_launch_blocks = false;
  /// One of `Report::waits`, which then has no effect, as if it had been removed from the source.
  std::string removed_wait = {};

  enum class Network : uint8_t { Works, NeverConnects, Fails };
  /// On a network that `Fails`, NCCL connects, but no operation ends, and each backend reports an error.
  Network network = Network::Works;

  /// The names of one of braid's kernels whose last result is then a tenth too large, and of one that finds no memory.
  /// The library checks a kernel once in a process, so these and `has_nvcc` are for a process of their own.
  std::string wrong_kernel = {};
  std::string crashing_kernel = {};
  int wrong_gpu = -1;  ///< The one GPU on which `wrong_kernel` is wrong, or -1 for all.
  bool has_nvcc = true;

  /// What `gpu_properties` reports. Nothing else follows from these.
  std::string name = "Mock GPU";
  bool has_bfloat16 = true;
  std::vector<double> free_memory = std::vector(kGpus, 0x1p33);
};

struct Report {
  /// The first race or deadlock, after which every launch throws. Empty if there was none.
  std::string fault;
  /// What each waiting host was waiting for when a communicator was first aborted. A cycle that runs through a wait
  /// for another host is no `fault` that the mock can see, and shows here once it has timed out.
  std::string stalls;
  /// A name for each of the program's waits that has had to do with a GPU: each call of `Future::wait`, by its address,
  /// and each kind of wait for an event or of `record_stream`.
  std::set<std::string> waits;
};

/// Gives the process fresh GPUs, and installs the mock in LibTorch if need be.
void reset(const Options& options = {});
Report report();

struct Launch {
  std::string name;  ///< "aten::mm", "nccl::all_gather", "upload"
  int stream = 0;
  Clock clock{};
  /// The bytes of the GPU's memory that the kernel reads, plus those that it writes. No cache is modelled: an element
  /// counts once in each direction, however often the kernel uses it.
  size_t bytes = 0;

  /// Whether the two kernels may run at the same time.
  bool overlaps(const Launch& other) const {
    return clock[other.stream] < other.clock[other.stream] && other.clock[stream] < clock[stream];
  }
};

/// What a GPU's host has done.
struct Timeline {
  std::vector<Launch> launches;
  /// For each time that the host has waited for the GPU, the number of launches before it.
  std::vector<size_t> host_waits;
};

/// Returns the GPU's timeline since the last call, and starts a new one.
Timeline take_timeline(int gpu);

/// The most bytes that the tensors on `gpu` have taken at once since the last call.
size_t take_peak_bytes(int gpu);

/// Waits until the present timeline of `gpu` has a wait of its host. Returns false if it has none in time.
bool host_comes_to_a_wait(int gpu, std::chrono::seconds patience);

/// The kernels that `gpu` has not finished.
size_t unfinished_kernels(int gpu);

/// Whether this process has asked for the number of GPUs, after which a real one could not fork ranks.
bool has_started_cuda();

}  // namespace braid::mock
