#include <braid/comm/gpus.h>
#include <braid/comm/init.h>
#include <braid/error.h>

#include "comm/connection.h"
#include "comm/meeting.h"
#include "comm/nccl/environment.h"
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
#include <string>

namespace braid {
namespace {

using detail::variable;

void check_options(const InitOptions& options) {
  if (!(options.timeout.count() > 0)) {
    throw UsageError("the timeout is {:g} s, but must be positive", options.timeout.count());
  }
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

Group init(const InitOptions& options) {
  check_options(options);
  detail::start_openmp([] { at::get_num_threads(); });
  const detail::Place place = detail::Place::from_environment();
  const auto session = std::make_shared<detail::Session>();
  session->options = options;
  session->options.timeout = std::min<std::chrono::duration<double>>(options.timeout, detail::kNeverTimeOut);
  session->rank = place.rank;
  session->size = place.size;
  if (!variable("BRAID_LAUNCHER").empty()) session->grace = std::chrono::seconds(2);

  if (place.size > 1) {
    detail::meet(place, session);
    if (options.device != at::kCPU) detail::configure_nccl(session->address, options.interface);
  } else {
    session->take_device(0);
  }
  const Group world = place.size > 1 ? detail::join(session) : Group(nullptr, "world", session->device);
  const int neighbours = ranks_sharing_cores(world);
  if (place.size > 1) {
    const detail::Starter starter = detail::starter();
    const bool one_terminal = starter != detail::Starter::Variables && starter != detail::Starter::Torchrun;
    // This also keeps rank 0, and with it the store, alive until every rank has joined.
    session->start_monitor(one_terminal, std::bind_front(&Group::all_gather_text, world));
  }

  const int cores = detail::usable_cores();
  session->may_spin = neighbours <= cores;
  const int share = std::max(1, cores / neighbours);
  start_threads(options.threads, share);
  if (world.rank() == 0 && options.threads == 0 && options.device == at::kCPU) point_out_torchruns_default(share);
  return world;
}

bool cuda_available() { return gpu_count() > 0; }

void note_step(int64_t step) { detail::Record::of_this_thread()->set_step(step); }

}  // namespace braid
