#pragma once

#include <braid/comm/group.h>

#include "plan/parts.h"

#include <map>
#include <string>

namespace braid::train {

/// Seconds for some amount of work.
struct Pace {
  double fixed = 0;
  double per_unit = 0;

  double operator()(double units) const { return fixed + (per_unit * units); }
};

/// The share of a GPU's free memory that a job plans to use. The allocator loses some memory between its blocks, and no
/// estimate is exact.
inline constexpr double kUsableShareOfAGpu = 0.85;
/// What NCCL's buffers and the libraries' kernels and workspaces take of the memory that is free when a job starts.
inline constexpr double kGpuOverhead = 1e9;

/// How fast one rank is, and how ranks are joined.
struct Machine {
  /// What a whole layer was seen to take, by the tokens in a microbatch.
  struct Timing {
    Pace forward;
    Pace backward;
  };

  std::string name;
  int64_t ranks_per_host = 1;
  int64_t ranks_at_once = 0;  ///< If the ranks take turns on fewer cores. Otherwise 0.
  double memory = 0;          ///< A rank's bytes.
  double overhead = 0;        ///< Those of them that it takes before it has a tensor.

  // A second's worth, in the job's dtype.
  double product_flops = 1;
  double attention_flops = 1;
  double memory_bytes = 1;

  /// By the bytes that a rank sends, within a host and between hosts.
  Pace inside;
  Pace between;

  /// By kind of layer. A timing counts in place of the rates above.
  std::map<size_t, Timing> timings;
};

/// Reads a hardware file, and gives `config` the defaults of a job on that hardware. Throws a UsageError that names the
/// file and the key.
Machine read_hardware(const std::filesystem::path& file, Config& config);

/// Times the model's layers and the links on the ranks of `world`, which stand for the job's `parallel.auto`.
/// Collective. The result is rank 0's.
Machine measure_machine(const Model& model, const Config& config, const Group& world);

/// Reads "16GB" or "512 MiB". Throws a UsageError that names `what`.
double parse_bytes(std::string_view what, std::string_view text);

}  // namespace braid::train
