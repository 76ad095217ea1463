#include <braid/comm/gpus.h>
#include <braid/comm/init.h>
#include <braid/error.h>

#include "comm/connection.h"
#include "comm/meeting.h"
#include "comm/nccl/environment.h"
#include "comm/startup.h"
#include "support/console.h"
#include "support/cores.h"
#include "support/network.h"
#include "support/openmp_note.h"
#include "support/place.h"
#include "support/resource_limits.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <sched.h>

#include <algorithm>
#include <climits>
#include <string>

namespace braid {
namespace {

using detail::variable;

/// How many ranks run on the same cores of the same host as this one. A cluster's launcher may have pinned them apart.
int ranks_sharing_cores(const Group& world) {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  const std::string place = detail::host_name() + std::string(reinterpret_cast<const char*>(&mask), sizeof mask);
  return static_cast<int>(std::ranges::count(world.all_gather_text(place), place));
}

/// Starts the calling thread's intra-op threads: as many as are `wanted`, or OMP_NUM_THREADS says, or else `share`.
void start_threads(int wanted, int share) {
  const bool chosen_by_openmp = wanted == 0 && !variable("OMP_NUM_THREADS").empty();
  const int threads = chosen_by_openmp ? at::get_num_threads() : wanted > 0 ? wanted : share;
  // OpenMP aborts if it cannot start its threads, and LibTorch starts as many again for a pool of its own.
  detail::require_threads(2 * (threads - 1));
  if (!chosen_by_openmp) at::set_num_threads(threads);
  // OpenMP starts them at its first parallel loop, which must come while there still is room.
  if (threads > 1) at::ones({2 * at::internal::GRAIN_SIZE}, at::kByte);
}

void point_out_torchruns_default(int share) {
  if (detail::starter() != detail::Starter::Torchrun || variable("OMP_NUM_THREADS") != "1" || share == 1) return;
  detail::notice(
      "each rank computes on 1 of its {0} cores, because torchrun sets OMP_NUM_THREADS=1 unless you have set it; start "
      "torchrun with OMP_NUM_THREADS={0}",
      share);
}

}  // namespace

void detail::check_options(const InitOptions& options) {
  if (options.threads < 0) {
    throw UsageError("threads is {}, but must be positive, or 0 for a share of the cores", options.threads);
  }
  if (options.device != at::kCPU && options.device != at::kCUDA) {
    throw UsageError("the device is {}, but must be cpu or cuda", c10::DeviceTypeName(options.device, true));
  }
  if (options.device == at::kCUDA && !cuda_available()) throw UsageError("the device is cuda, but {}", why_no_gpu());
  detail::addresses_of_interfaces(options.interface);
  if (options.backend == Backend::Nccl && options.device != at::kCUDA) {
    throw UsageError("the nccl backend needs the device cuda");
  }
}

std::shared_ptr<detail::Session> detail::open_session(const InitOptions& options, int rank, int size) {
  if (!(options.timeout.count() > 0)) {
    throw UsageError("the timeout is {:g} s, but must be positive", options.timeout.count());
  }
  start_openmp([] { at::get_num_threads(); });
  auto session = std::make_shared<Session>();
  session->options = options;
  session->options.timeout = std::min<std::chrono::duration<double>>(options.timeout, kNeverTimeOut);
  session->rank = rank;
  session->size = size;
  if (!variable("BRAID_LAUNCHER").empty()) session->grace = std::chrono::seconds(2);
  return session;
}

Group detail::start_job(const std::shared_ptr<Session>& session, int most_threads) {
  const InitOptions& options = session->options;
  const bool alone = session->size == 1;
  if (alone) session->take_device(0);
  if (!alone && options.device != at::kCPU) configure_nccl_errors();
  const Group world = alone ? Group(nullptr, "world", session->device) : join(session);
  const int neighbours = ranks_sharing_cores(world);
  if (!alone) {
    const Starter by = starter();
    const bool one_terminal = by == Starter::Mpirun || by == Starter::Hydra || by == Starter::Slurm;
    // This also keeps rank 0, and with it the store, alive until every rank has joined.
    session->start_monitor(one_terminal, std::bind_front(&Group::all_gather_text, world));
  }

  const int cores = usable_cores();
  session->may_spin = neighbours <= cores;
  const int share = std::clamp(cores / neighbours, 1, most_threads);
  start_threads(options.threads, share);
  if (world.rank() == 0 && options.threads == 0 && options.device == at::kCPU) point_out_torchruns_default(share);
  return world;
}

Group init(const InitOptions& options) {
  detail::check_options(options);
  const detail::Place place = detail::Place::from_environment();
  const auto session = detail::open_session(options, place.rank, place.size);
  if (place.size > 1) {
    detail::meet(place, session);
    if (options.device != at::kCPU) detail::configure_nccl_network(session->address, options.interface);
  }
  return detail::start_job(session, INT_MAX);
}

bool cuda_available() { return gpu_count() > 0; }

void note_step(int64_t step) { detail::Record::of_this_thread()->set_step(step); }

}  // namespace braid
