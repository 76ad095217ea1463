// How the code that coordinates a job grows with the number of ranks. docs/performance.md has the method.

#include <braid/braid.h>

#include "bench/simulated_ranks.h"
#include "checkpoint/staging.h"
#include "comm/meeting.h"
#include "comm/rendezvous.h"
#include "monitor/monitor.h"
#include "nn/parameter_state.h"
#include "support/resource_limits.h"

#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <list>
#include <sstream>

namespace braid::bench {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::array kSizes = {64, 1024, 16384};

/// The figures for one number of ranks, in the order of the table's rows.
using Column = std::vector<std::pair<std::string, double>>;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The other ranks' monitors. Each answers a status of rank 0's with the same status. When `control` says so, the last
/// rank dies. Returns once all others have the diagnosis.
void play_monitors(int ranks, detail::Wire& control) {
  std::optional<nlohmann::json> order;
  while (!(order = control.receive())) std::this_thread::sleep_for(1ms);
  std::string host;
  int port = 0;
  std::string password;
  std::istringstream(order->at("place").get<std::string>()) >> host >> port >> password;
  std::list<detail::Wire> wires;
  for (int rank = 1; rank < ranks; ++rank)
    wires.emplace_back(detail::Wire::connect(host, port, 60s)).send({{"password", password}, {"rank", rank}});
  while (!wires.empty()) {
    if (control.receive()) wires.pop_back();
    wires.remove_if([](detail::Wire& wire) {
      while (const auto message = wire.receive()) {
        if (message->contains("diagnosis")) return true;
        wire.send(*message);
      }
      return wire.closed();
    });
    std::this_thread::sleep_for(5ms);
  }
}

void measure_monitor(int ranks, Column& column) {
  const detail::Listener listener("127.0.0.1");
  detail::Wire control = detail::Wire::connect("127.0.0.1", listener.port(), 5s);
  const pid_t others = fork();
  if (others == 0) {
    detail::Wire orders = listener.accept().value();
    play_monitors(ranks, orders);
    _exit(0);
  }
  const auto record = std::make_shared<detail::Record>();
  std::vector<std::shared_ptr<detail::Record::GroupLog>> groups;
  for (const char* axis : {"world", "pp", "dp_replicate", "dp_shard", "cp", "tp"})
    record->begin(groups.emplace_back(record->add_group(axis, axis)), "all_reduce");
  const auto tell = [&](const std::string& place) {
    control.send({{"place", place}});
    return std::vector<std::string>();
  };
  const auto monitor = detail::Monitor::start(
      {.hosts = std::vector<int>(ranks), .timeout = 5min, .record = record, .before_reporting = [](const auto&) {}},
      "127.0.0.1", tell);

  std::this_thread::sleep_for(2s);
  const double before = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
  std::this_thread::sleep_for(5s);
  column.emplace_back("The monitor: rank 0's CPU time in each second, ms",
                      1e3 * (cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - before) / 5);
  const auto death = std::chrono::steady_clock::now();
  control.send({{"die", true}});
  waitpid(others, nullptr, 0);
  column.emplace_back("The monitor: from a death until all ranks know, ms", 1e3 * seconds_since(death));
  if (monitor->diagnosis() == nullptr || monitor->diagnosis()->rank != ranks - 1)
    throw Error("the monitor has blamed another rank");
}

void measure_rendezvous(int ranks, Column& column) {
  const auto store = c10::make_intrusive<CountingStore>();
  on_threads(ranks, [&](int rank) {
    const auto session = session_of(rank, ranks);
    const detail::Roster job = detail::whole_job(session);
    session->store = store;
    session->store_is_in_memory = true;
    session->store = c10::make_intrusive<c10d::PrefixStore>(detail::agree_on_attempt(job), store);
    detail::claim_rank(*session);
    detail::agree_on_addresses(job, "127.0.0.1", {fmt::format("10.0.{}.{}", rank / 2048, rank / 8 % 256)});
  });
  column.emplace_back("The rendezvous: bytes through the store, kB", 1e-3 * static_cast<double>(store->bytes));
}

void measure_group(int ranks, Column& column) {
  const auto session = session_of(0, ranks);
  session->most_eager_ranks = 1;
  session->hosts = detail::whole_job(session).world_ranks;
  const Group world = group_over(std::make_shared<EchoTransport>(), session);
  const Group first = world.split(0, "first");
  const double before = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
  const Group second = world.split(0, "second");
  column.emplace_back("Making a group of all ranks: a rank's CPU time, ms",
                      1e3 * (cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - before));
}

void measure_checkpoints(int ranks, const fs::path& folder, Column& column) {
  constexpr int kParameters = 8;
  const auto transport = std::make_shared<ThreadTransport>(ranks);
  std::vector<double> saving(ranks);
  std::vector<double> loading(ranks);
  std::atomic<int> wrong = 0;
  on_threads(ranks, [&](int rank) {
    ThreadTransport::rank = rank;
    const Group world = group_over(transport, session_of(rank, ranks));
    Parameters parameters;
    for (int index = 0; index < kParameters; ++index) {
      const Parameter& parameter =
          parameters.emplace_back(at::zeros({1}).expand({ranks, 4}), fmt::format("layers.{}.weight", index));
      detail::keep_box(parameter, at::full({1, 4}, static_cast<float>(rank)), 0, rank);
    }
    AdamW optimizer(parameters, {});
    for (Optimizer::Slot& slot : optimizer.slots()) {
      for (auto& [name, moment] : slot.state) moment = at::ones({1, 4});
    }
    const State state = State().add(parameters).add(optimizer);
    const auto timed = [](const auto& work) {
      const double before = cpu_seconds() - ThreadTransport::seconds_inside;
      work();
      return 1e3 * (cpu_seconds() - ThreadTransport::seconds_inside - before);
    };
    Checkpoints checkpoints(folder, world);
    saving[rank] = timed([&] { checkpoints.save(state, 1); });
    parameters.back().local().zero_();
    loading[rank] = timed([&] { checkpoints.resume(state); });
    wrong += int{parameters.back().local()[0][0].item<float>() != static_cast<float>(rank)};
  });
  if (wrong > 0) throw Error("{} ranks have loaded other values than they saved", wrong.load());
  for (auto [name, times] : {std::pair("Saving", saving), {"Resuming", loading}}) {
    column.emplace_back(fmt::format("{}: rank 0's CPU time, ms", name), times[0]);
    std::ranges::sort(times);
    column.emplace_back(fmt::format("{}: the median rank's CPU time, ms", name), times[ranks / 2]);
  }
}

void measure_staging(int ranks, const fs::path& folder, Column& column) {
  create_directories(folder);
  const detail::Staging staging(folder);
  const double before = cpu_seconds();
  int commits = 0;
  for (int part = 0; part < ranks; ++part)
    commits += int{staging.claim(1, part) && staging.finish(1, part, ranks, "{}", 0666)};
  staging.manifests(1, ranks);
  staging.close();
  if (commits != 1) throw Error("{} ranks would have committed the checkpoint", commits);
  column.emplace_back("The survivors' claims after a failure: all ranks' CPU time, ms", 1e3 * (cpu_seconds() - before));
}

void print_table() {
  detail::raise_open_file_limit();
  const fs::path folder = fs::temp_directory_path() / fmt::format("braid-coordination-{}", getpid());
  const auto clean_up = c10::make_scope_exit([&] { fs::remove_all(folder); });
  std::array<Column, kSizes.size()> columns;
  at::set_num_threads(1);
  for (size_t size = 0; size < kSizes.size(); ++size) {
    const int ranks = kSizes[size];
    fmt::print(stderr, "{} ranks meet\n", ranks);
    measure_rendezvous(ranks, columns[size]);
    measure_group(ranks, columns[size]);
    fmt::print(stderr, "{} ranks save and resume\n", ranks);
    measure_checkpoints(ranks, folder / fmt::format("checkpoints-{}", ranks), columns[size]);
    measure_staging(ranks, folder / fmt::format("staging-{}", ranks), columns[size]);
  }
  // Last, since a process keeps its latest monitor, with a socket for each rank.
  for (size_t size = 0; size < kSizes.size(); ++size) measure_monitor(kSizes[size], columns[size]);
  fmt::print("| | 64 ranks | 1,024 | 16,384 | Growth over the last 16 times the ranks |\n|---|---|---|---|---|\n");
  for (size_t row = 0; row < columns[0].size(); ++row) {
    const auto figure = [&](size_t size) { return columns[size][row].second; };
    fmt::print("| {} | {:.1f} | {:.1f} | {:.1f} | {:.1f}× |\n", columns[0][row].first, figure(0), figure(1), figure(2),
               figure(2) / figure(1));
  }
}

}  // namespace
}  // namespace braid::bench

int main() {
  return braid::run_program([] {
    braid::bench::print_table();
    return 0;
  });
}
