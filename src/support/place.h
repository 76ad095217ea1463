#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace braid::detail {

/// What started this process as a rank. `Variables` is any launcher that sets RANK and WORLD_SIZE, ours included, or a
/// user who does. `Mpirun` is Open MPI's, and `Hydra` is the mpirun of MPICH and of Intel MPI.
enum class Starter : uint8_t { Nobody, Variables, Torchrun, Mpirun, Hydra, Slurm };

/// A lone task of mpirun or srun is no rank: it may be a shell, or a program that starts its own ranks. Nor is a
/// program that is started from the shell of `srun --pty`.
Starter starter();

/// A process's place in its job, and where the job's ranks meet.
struct Place {
  /// What the launcher says of the hosts that the ranks are on.
  enum class Spread : uint8_t { Unknown, OneHost, SeveralHosts };

  int rank = 0;
  int size = 1;
  /// The hosts that rank 0 may be on, the likeliest first. Only Slurm leaves more than one.
  std::vector<std::string> addresses;
  int port = 0;
  Spread spread = Spread::Unknown;

  /// Throws a UsageError that names a variable that is missing or unfit.
  static Place from_environment();
};

/// The variable that is set for a rank which its own supervisor has restarted, whatever the other ranks are doing.
inline constexpr const char* kRestartVariable = "BRAID_RESTARTED";

/// The value of an environment variable; empty if it is not set.
std::string variable(const char* name);

}  // namespace braid::detail
