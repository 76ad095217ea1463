#include <braid/base/cores.h>
#include <braid/base/error.h>
#include <braid/base/network.h>
#include <braid/base/place.h>
#include <braid/comm/connection.h>
#include <braid/comm/init.h>
#include <braid/comm/nccl/backend.h>
#include <braid/comm/rendezvous.h>
#include <braid/watch/monitor.h>

#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <string>

namespace braid {
namespace {

using detail::variable;

constexpr std::chrono::hours kLongestTimeout{24 * 365};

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
  if (options.device == at::kCUDA && !cuda_available())
    throw UsageError("the device is cuda, but {}", detail::why_no_gpu());
  if (!options.interface.empty()) detail::address_of_interface(options.interface);
  if (options.backend == Backend::Nccl && options.device != at::kCUDA) {
    throw UsageError("the nccl backend needs the device cuda");
  }
}

c10::intrusive_ptr<c10d::Store> store_at(const detail::Place& place, detail::Session& session) {
  // torchrun's agent hosts the store itself, and keeps it across restarts. A process may also join more than once.
  const bool serve = session.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  static std::atomic<int> joins = 0;
  const std::string prefix = fmt::format("braid/{}/{}", variable("TORCHELASTIC_RESTART_COUNT"), joins++);
  return c10::make_intrusive<c10d::PrefixStore>(prefix, detail::open_store(session, place.address, place.port, serve));
}

/// The address at which the other ranks can reach this one.
std::string own_address(const detail::Place& place, const std::shared_ptr<detail::Session>& session) {
  std::string interface = session->options.interface;
  if (interface.empty()) interface = variable("GLOO_SOCKET_IFNAME");
  const std::string own =
      interface.empty() ? detail::address_towards(place.address) : detail::address_of_interface(interface);
  // On rank 0's own host, its name often stands for a loopback address.
  const auto all = detail::exchange_in_store(detail::whole_job(session), "addresses", own);
  const auto elsewhere = std::ranges::find_if_not(all, detail::is_loopback);
  return interface.empty() && detail::is_loopback(own) && elsewhere != all.end() ? detail::address_towards(*elsewhere)
                                                                                 : own;
}

/// How many ranks run on the same cores of the same host as this one. A cluster's launcher may have pinned them apart.
int ranks_sharing_cores(const Group& world) {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  const std::string place = detail::host_name() + std::string(reinterpret_cast<const char*>(&mask), sizeof mask);
  return static_cast<int>(std::ranges::count(world.all_gather_text(place), place));
}

}  // namespace

Group init(const InitOptions& options) {
  check_options(options);
  at::get_num_threads();  // OpenMP writes its note on first use.
  detail::remove_openmp_note();
  const detail::Place place = detail::Place::from_environment();
  const auto session = std::make_shared<detail::Session>();
  session->options = options;
  session->options.timeout = std::min<std::chrono::duration<double>>(options.timeout, kLongestTimeout);
  session->rank = place.rank;
  session->size = place.size;
  if (!variable("BRAID_LAUNCHER").empty()) session->grace = std::chrono::seconds(2);

  if (place.size > 1) {
    session->store = store_at(place, *session);
    detail::claim_rank(*session);
    session->address = own_address(place, session);
  } else {
    session->take_device(0);
  }
  const Group world = place.size > 1 ? detail::join(session) : Group(nullptr, "world", session->device);
  const int neighbours = ranks_sharing_cores(world);
  if (place.size > 1) {
    const detail::Starter starter = detail::starter();
    const bool one_terminal = starter == detail::Starter::Mpirun || starter == detail::Starter::Slurm;
    // This also keeps rank 0, and with it the store, alive until every rank has joined.
    session->monitor =
        detail::Monitor::start({place.rank, session->hosts, session->options.timeout, one_terminal, session->record},
                               session->address, std::bind_front(&Group::all_gather_text, world));
  }

  const int cores = detail::usable_cores();
  session->may_spin = neighbours <= cores;
  if (options.threads > 0) {
    at::set_num_threads(options.threads);
  } else if (variable("OMP_NUM_THREADS").empty()) {
    at::set_num_threads(std::max(1, cores / neighbours));
  }
  return world;
}

bool cuda_available() { return detail::gpu_count() > 0; }

void note_step(int64_t step) { detail::Record::of_this_thread()->set_step(step); }

}  // namespace braid
