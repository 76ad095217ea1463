#include "support/place.h"

#include <braid/error.h>

#include "support/checksum.h"

#include <charconv>
#include <climits>
#include <cstdlib>

namespace braid::detail {
namespace {

std::string required_variable(const char* name) {
  std::string value = variable(name);
  if (!value.empty()) return value;
  throw UsageError("{} is not set. {}", name,
                   starter() == Starter::Mpirun
                       ? "On several hosts, pass the host of rank 0 as in: mpirun -x MASTER_ADDR=HOST"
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

Place read_place(const char* rank, const char* size) {
  const int ranks = integer_variable(size, 1, INT_MAX);
  return {integer_variable(rank, 0, ranks - 1), ranks};
}

/// A port that differs from job to job, and is below the ports that the kernel hands out.
int port_of_job(std::string_view job) { return 20'000 + static_cast<int>(hash_of(job) % 9'973); }

Place::Spread spread_if(bool one_host) { return one_host ? Place::Spread::OneHost : Place::Spread::SeveralHosts; }

Place place_by_variables() {
  Place place = read_place("RANK", "WORLD_SIZE");
  if (const std::string here = variable("LOCAL_WORLD_SIZE"); !here.empty()) {
    place.spread = spread_if(here == std::to_string(place.size));
  } else if (const std::string nodes = variable("SLURM_JOB_NUM_NODES"); !nodes.empty() && nodes != "1") {
    place.spread = Place::Spread::SeveralHosts;
  }
  return place;
}

Place place_under_mpirun() {
  Place place = read_place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  place.spread = spread_if(variable("OMPI_COMM_WORLD_LOCAL_SIZE") == std::to_string(place.size));
  if (place.spread == Place::Spread::OneHost) place.address = "127.0.0.1";
  place.port = port_of_job(variable("PMIX_NAMESPACE") + variable("OMPI_MCA_ess_base_jobid"));
  return place;
}

Place place_under_slurm() {
  Place place = read_place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  const bool one_host = variable("SLURM_STEP_NUM_NODES") == "1";
  place.spread = spread_if(one_host);
  place.address = one_host ? "127.0.0.1" : first_slurm_host(variable("SLURM_STEP_NODELIST"));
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
  const auto several = [](const char* name) { return !variable(name).empty() && variable(name) != "1"; };
  if (!variable("RANK").empty() || !variable("WORLD_SIZE").empty()) {
    return variable("TORCHELASTIC_RUN_ID").empty() ? Starter::Variables : Starter::Torchrun;
  }
  if (several("OMPI_COMM_WORLD_SIZE")) return Starter::Mpirun;
  return several("SLURM_STEP_NUM_TASKS") ? Starter::Slurm : Starter::Nobody;
}

Place Place::from_environment() {
  const Starter by = starter();
  if (by == Starter::Nobody) return {};
  Place place = by == Starter::Mpirun  ? place_under_mpirun()
                : by == Starter::Slurm ? place_under_slurm()
                                       : place_by_variables();
  if (place.size == 1) return place;
  if (place.address.empty() || !variable("MASTER_ADDR").empty()) place.address = required_variable("MASTER_ADDR");
  if (place.port == 0 || !variable("MASTER_PORT").empty()) place.port = integer_variable("MASTER_PORT", 1, USHRT_MAX);
  return place;
}

std::string first_slurm_host(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

}  // namespace braid::detail
