#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace braid::train {

/// The most ranks along any one axis.
inline constexpr int64_t kLargestDegree = 4096;

/// The number of ranks along each axis of parallelism. A job's keys, its layout and the planner's choices all use this
/// value. A new axis needs a member here, a row in `kAxes`, and its key in fields.cpp.
struct Degrees {
  int64_t pp = 1;
  int64_t dp_replicate = 1;
  int64_t dp_shard = 1;
  int64_t cp = 1;
  int64_t tp = 1;
  int64_t ep = 1;  ///< Divides `shard_ranks()`, and adds no ranks.

  /// The number of ranks in the job.
  int64_t ranks() const;
  /// The number of ranks that read different samples.
  int64_t data_ranks() const;
  /// The number of ranks over which FSDP shards a parameter. An expert is sharded over `ep` times fewer.
  int64_t shard_ranks() const { return dp_shard * cp; }
  /// The number of whole copies of the weights and the optimiser's state in the job.
  int64_t replicas() const { return dp_replicate; }

  /// "pp 2 x dp_replicate 1 x dp_shard 2 x tp 1", with cp and ep if they are above 1.
  std::string describe() const;

  bool operator==(const Degrees&) const = default;
};

/// One axis of the job's mesh. Its key is `parallel.<name>`.
struct Axis {
  const char* name;
  int64_t Degrees::* degree;
  bool splits_batch;  ///< Whether the ranks along the axis read different samples.
};

/// The axes of the mesh, outermost first.
inline constexpr std::array kAxes = {
    Axis{"pp", &Degrees::pp, false},
    Axis{"dp_replicate", &Degrees::dp_replicate, true},
    Axis{"dp_shard", &Degrees::dp_shard, true},
    Axis{"cp", &Degrees::cp, false},
    Axis{"tp", &Degrees::tp, false},
};

}  // namespace braid::train
