#include <braid/base/cores.h>
#include <braid/base/error.h>
#include <braid/comm/connection.h>
#include <braid/comm/init.h>
#include <braid/comm/rendezvous.h>

#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <string>

namespace braid {
namespace {

constexpr std::chrono::hours kLongestTimeout{24 * 365};

/// The value of an environment variable; empty if it is not set.
std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string required_variable(const char* name) {
  std::string value = variable(name);
  if (value.empty()) {
    throw UsageError(
        "{} is not set. A rank needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT; `braid launch` sets them", name);
  }
  return value;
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

c10::intrusive_ptr<c10d::Store> store_from_environment(detail::Session& session) {
  const std::string host = required_variable("MASTER_ADDR");
  const int port = integer_variable("MASTER_PORT", 1, USHRT_MAX);
  session.loopback = detail::is_loopback(host);

  // torchrun's agent hosts the store itself, and keeps it across restarts. A process may also join more than once.
  const bool serve = session.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  static std::atomic<int> joins = 0;
  const std::string prefix = fmt::format("braid/{}/{}", variable("TORCHELASTIC_RESTART_COUNT"), joins++);
  return c10::make_intrusive<c10d::PrefixStore>(prefix, detail::open_store(session, host, port, serve));
}

/// How many ranks run on the same cores of the same host as this one. A cluster's launcher may have pinned them apart.
int ranks_sharing_cores(const Group& world) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof mask, &mask);
  const std::string place = host.data() + std::string(reinterpret_cast<const char*>(&mask), sizeof mask);
  const auto places = world.all_gather_text(place);
  return static_cast<int>(std::count(places.begin(), places.end(), place));
}

/// LLVM's and Intel's OpenMP note in /dev/shm that they are loaded, and a rank that is killed would leave the note
/// behind.
void remove_openmp_note() {
  at::get_num_threads();  // It is written on first use.
  unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid()).c_str());
}

}  // namespace

Group init(const InitOptions& options) {
  if (!(options.timeout.count() > 0)) {
    throw UsageError("the timeout is {:g} s, but must be positive", options.timeout.count());
  }
  if (options.threads < 0) {
    throw UsageError("threads is {}, but must be positive, or 0 for a share of the cores", options.threads);
  }
  remove_openmp_note();
  const auto session = std::make_shared<detail::Session>();
  session->options = options;
  session->options.timeout = std::min<std::chrono::duration<double>>(options.timeout, kLongestTimeout);
  if (!variable("BRAID_LAUNCHER").empty()) session->grace = std::chrono::seconds(2);
  if (!variable("RANK").empty() || !variable("WORLD_SIZE").empty()) {
    session->size = integer_variable("WORLD_SIZE", 1, INT_MAX);
    session->rank = integer_variable("RANK", 0, session->size - 1);
  }

  Group world;
  if (session->size > 1) {
    session->store = store_from_environment(*session);
    world = detail::join(session);
  }

  // This collective also keeps rank 0, and with it the store, alive until every rank has joined.
  const int neighbours = ranks_sharing_cores(world);
  const int cores = detail::usable_cores();
  session->may_spin = neighbours <= cores;
  if (options.threads > 0) {
    at::set_num_threads(options.threads);
  } else if (variable("OMP_NUM_THREADS").empty()) {
    at::set_num_threads(std::max(1, cores / neighbours));
  }
  return world;
}

}  // namespace braid
