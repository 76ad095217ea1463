#include "support/place.h"

#include <braid/error.h>

#include "support/checksum.h"
#include "support/slurm.h"

#include <sys/socket.h>

#include <charconv>
#include <climits>
#include <cstdlib>

namespace braid::detail {
namespace {

std::string required_variable(const char* name) {
  std::string value = variable(name);
  if (!value.empty()) return value;
  if (in_batch_script() && std::string_view(name) == "RANK")
    throw UsageError(
        "WORLD_SIZE is set, but this is sbatch's script and no rank; start braid with srun, or unset WORLD_SIZE");
  const Starter by = starter();
  throw UsageError("{} is not set. {}", name,
                   by == Starter::Mpirun ? "On several hosts, pass the host of rank 0 as in: mpirun -x MASTER_ADDR=HOST"
                   : by == Starter::Hydra
                       ? "On several hosts, pass the host of rank 0 as in: mpirun -genv MASTER_ADDR HOST"
                       : "A rank needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT; `braid launch` sets them");
}

int integer_variable(const char* name, int least, int most) {
  const std::string text = required_variable(name);
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    throw UsageError("{} is '{}', but must be an integer from {} to {}", name, text, least, most);
  }
  return value;
}

/// Scripts for PyTorch often set WORLD_SIZE, and leave the rank to the launcher's own variable.
Place read_place(const char* rank, const char* size) {
  const int ranks = integer_variable(variable(size).empty() ? "WORLD_SIZE" : size, 1, INT_MAX);
  if (!variable("WORLD_SIZE").empty() && integer_variable("WORLD_SIZE", 1, INT_MAX) != ranks) {
    throw UsageError("WORLD_SIZE is {}, but the launcher has started {} ranks, as {} says; unset WORLD_SIZE",
                     variable("WORLD_SIZE"), ranks, size);
  }
  return {integer_variable(rank, 0, ranks - 1), ranks};
}

/// A port that differs from job to job, and is below the ports that the kernel hands out.
int port_of_job(std::string_view job) { return 20'000 + static_cast<int>(hash_of(job) % 9'973); }

Place::Spread spread_if(bool one_host) { return one_host ? Place::Spread::OneHost : Place::Spread::SeveralHosts; }

Place place_by_variables() {
  Place place = read_place("RANK", "WORLD_SIZE");
  if (const std::string here = variable("LOCAL_WORLD_SIZE"); !here.empty()) {
    place.spread = spread_if(here == std::to_string(place.size));
  } else if (place.rank == 0 && variable("SLURM_STEP_NUM_TASKS") == std::to_string(place.size) &&
             integer_variable("SLURM_PROCID", 0, INT_MAX) != 0) {
    throw UsageError("RANK is 0 in srun's task {}, as it is in every task if sbatch's script exports it; unset RANK",
                     variable("SLURM_PROCID"));
  } else if (const std::string nodes = variable("SLURM_JOB_NUM_NODES"); !nodes.empty() && nodes != "1") {
    place.spread = Place::Spread::SeveralHosts;
  }
  return place;
}

Place place_under_mpirun() {
  Place place = read_place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  place.spread = spread_if(variable("OMPI_COMM_WORLD_LOCAL_SIZE") == std::to_string(place.size));
  if (place.spread == Place::Spread::OneHost) place.addresses = {"127.0.0.1"};
  place.port = port_of_job(variable("PMIX_NAMESPACE") + variable("OMPI_MCA_ess_base_jobid"));
  return place;
}

/// Hydra gives a job no number. On one host, the process at the other end of PMI_FD stands for it.
Place place_under_hydra() {
  Place place = read_place("PMI_RANK", "PMI_SIZE");
  if (const std::string here = variable("MPI_LOCALNRANKS"); !here.empty())
    place.spread = spread_if(here == std::to_string(place.size));
  ucred proxy{};
  if (place.spread == Place::Spread::OneHost) {
    place.addresses = {"127.0.0.1"};
    socklen_t length = sizeof proxy;
    if (!variable("PMI_FD").empty())
      getsockopt(integer_variable("PMI_FD", 0, INT_MAX), SOL_SOCKET, SO_PEERCRED, &proxy, &length);
  }
  place.port = port_of_job(fmt::format("{} {} {}", proxy.pid, variable("SLURM_JOB_ID"), variable("PBS_JOBID")));
  return place;
}

Place place_under_slurm() {
  Place place = read_place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (const std::string nodes = variable("SLURM_STEP_NUM_NODES"); !nodes.empty())
    place.spread = spread_if(nodes == "1");
  if (place.spread == Place::Spread::OneHost) {
    place.addresses = {"127.0.0.1"};
  } else if (place.rank == 0 && !variable("SLURMD_NODENAME").empty()) {
    place.addresses = {variable("SLURMD_NODENAME")};
  } else if (variable("MASTER_ADDR").empty()) {
    place.addresses = slurm_step_hosts();
  }
  place.port = port_of_job(variable("SLURM_JOB_ID") + "." + variable("SLURM_STEP_ID"));
  return place;
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Launchers nest, as torchrun does in srun, so the innermost is asked first.
Starter starter() {
  const auto is_set = [](const char* name) { return !variable(name).empty(); };
  const auto several = [&](const char* name) { return is_set(name) && variable(name) != "1"; };
  if (is_set("RANK")) return is_set("TORCHELASTIC_RUN_ID") ? Starter::Torchrun : Starter::Variables;
  if (several("OMPI_COMM_WORLD_SIZE")) return Starter::Mpirun;
  const bool is_slurm_task = is_set("SLURM_PROCID") && !in_slurm_shell() && !in_batch_script();
  const bool slurm_has_ranks = is_slurm_task && (several("SLURM_STEP_NUM_TASKS") || several("WORLD_SIZE"));
  // srun sets PMI_SIZE too, with --mpi=pmi2. Hydra starts its own processes through srun, and sets MPI_LOCALNRANKS.
  if (several("PMI_SIZE") && (is_set("MPI_LOCALNRANKS") || !slurm_has_ranks)) return Starter::Hydra;
  if (slurm_has_ranks) return Starter::Slurm;
  return is_set("WORLD_SIZE") ? Starter::Variables : Starter::Nobody;
}

Place Place::from_environment() {
  const Starter by = starter();
  if (by == Starter::Nobody) return {};
  Place place = by == Starter::Mpirun  ? place_under_mpirun()
                : by == Starter::Hydra ? place_under_hydra()
                : by == Starter::Slurm ? place_under_slurm()
                                       : place_by_variables();
  if (place.size == 1) return place;
  if (place.addresses.empty() || !variable("MASTER_ADDR").empty()) place.addresses = {required_variable("MASTER_ADDR")};
  if (place.port == 0 || !variable("MASTER_PORT").empty()) place.port = integer_variable("MASTER_PORT", 1, USHRT_MAX);
  return place;
}

}  // namespace braid::detail
