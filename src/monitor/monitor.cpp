#include "monitor/monitor.h"

#include "monitor/reports.h"
#include "support/network.h"
#include "support/random_name.h"
#include "support/signals.h"

#include <poll.h>

#include <algorithm>
#include <list>
#include <sstream>

namespace braid::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Status::Wait, operation, group, number, peer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Status, host, position, recent, entered, wait, done, oom)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Alarm, kind, rank, message, status)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Diagnosis, rank, status, headline, context)

namespace {

using namespace std::chrono_literals;

struct Registry {
  ~Registry() {
    for (const auto& known : all) {
      if (const auto monitor = known.lock(); monitor && marks_done) monitor->mark_done();
    }
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<Monitor>> all;
  std::atomic<bool> marks_done = false;
  std::function<void(const Diagnosis&)> handler;
  std::shared_ptr<Monitor> current;  // Last, so that its thread ends first.
};

Registry& registry() {
  static Registry one;
  return one;
}

/// The ranks that print the diagnosis, one for each terminal: the one to blame if it can, and otherwise the first that
/// can.
std::set<int> find_speakers(const Diagnosis& diagnosis, const std::vector<int>& hosts, bool one_terminal) {
  const std::set<int> absent(diagnosis.absent.begin(), diagnosis.absent.end());
  std::map<int, int> by_terminal;
  const auto ask = [&](int rank) { by_terminal.try_emplace(one_terminal ? 0 : hosts.at(rank), rank); };
  if (!absent.contains(diagnosis.rank)) ask(diagnosis.rank);
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (!absent.contains(rank)) ask(rank);
  }
  ask(diagnosis.rank);
  std::set<int> speakers;
  for (const auto& [terminal, rank] : by_terminal) speakers.insert(rank);
  return speakers;
}

void wait_for_input(const std::vector<int>& descriptors, RunningClock::duration patience) {
  std::vector<pollfd> polled;
  for (const int descriptor : descriptors) polled.push_back({descriptor, POLLIN, 0});
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(patience).count();
  poll(polled.data(), polled.size(), static_cast<int>(std::max<int64_t>(milliseconds, 0)));
}

/// Takes a connection from each other rank. They are known by the `password`, which only the job has.
std::map<int, Wire> admit_ranks(const Listener& listener, const std::string& password, const Monitor::Setup& setup) {
  const auto deadline = RunningClock::now() + std::max<std::chrono::duration<double>>(setup.timeout, 5s);
  std::map<int, Wire> wires;
  std::list<Wire> strangers;
  while (wires.size() + 1 < setup.hosts.size()) {
    if (RunningClock::now() > deadline)
      throw Error("rank 0 timed out waiting for the others on port {}", listener.port());
    std::vector<int> descriptors = {listener.descriptor()};
    for (const Wire& wire : strangers) descriptors.push_back(wire.descriptor());
    wait_for_input(descriptors, RunningClock::kReadEvery);
    while (auto wire = listener.accept()) strangers.push_back(std::move(*wire));
    std::erase_if(strangers, [&](Wire& wire) {
      auto hello = wire.receive();
      if (!hello) return wire.closed();
      if ((*hello)["password"] == password) wires.emplace(hello->at("rank").get<int>(), std::move(wire));
      return true;
    });
  }
  return wires;
}

}  // namespace

std::shared_ptr<Monitor> Monitor::start(Setup setup, const std::string& address, const Exchange& exchange) {
  std::map<int, Wire> wires;
  if (setup.rank == 0) {
    const Listener listener(address);
    const std::string password = random_name();
    exchange(fmt::format("{} {} {}", address, listener.port(), password));
    wires = admit_ranks(listener, password, setup);
  } else {
    std::string host;
    int port = 0;
    std::string password;
    std::istringstream(exchange("").front()) >> host >> port >> password;
    Wire& wire = wires.emplace(0, Wire::connect(host, port, 20s)).first->second;
    wire.send({{"password", password}, {"rank", setup.rank}});
  }
  auto monitor = std::make_shared<Monitor>(std::move(setup), std::move(wires));
  std::shared_ptr<Monitor> earlier;
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().all, [](const auto& known) { return known.expired(); });
  registry().all.push_back(monitor);
  earlier = std::exchange(registry().current, monitor);
  return monitor;
}

std::shared_ptr<Monitor> Monitor::current() {
  const std::scoped_lock lock(registry().mutex);
  return registry().current;
}

void Monitor::on_diagnosis(std::function<void(const Diagnosis&)> handler) {
  const std::scoped_lock lock(registry().mutex);
  registry().handler = std::move(handler);
}

void Monitor::mark_all_done_at_exit() { registry().marks_done = true; }

Monitor::Monitor(Setup setup, std::map<int, Wire> wires)
    : setup_(std::move(setup)), beat_(std::clamp<RunningClock::duration>(setup_.hosts.size() * 500us, 100ms, 1s)) {
  for (auto& [rank, wire] : wires) peers_[rank].wire = std::move(wire);
  thread_ = std::thread([this] { run(); });
}

Monitor::~Monitor() {
  mark_done();
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wake();
  thread_.join();
}

void Monitor::mark_done() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(done_, true)) send_status();
}

Diagnosis Monitor::raise(Alarm::Kind kind, std::string message, int status) {
  constexpr size_t kLongestMessage = size_t{16} << 10;
  message.resize(std::min(message.size(), kLongestMessage));
  const Alarm alarm{kind, setup_.rank, std::move(message), status};
  std::unique_lock lock(mutex_);
  if (decided_) return diagnosis_;
  if (setup_.rank != 0) {
    send_status();
    if (auto& wire = peers_[0].wire) wire->send({{"alarm", alarm}});
  }
  take(alarm);
  wake();
  changed_.wait(lock, [this] { return decided_.load(); });
  return diagnosis_;
}

void Monitor::wake() const { [[maybe_unused]] const auto written = write(waker_.writer.get(), "", 1); }

void Monitor::run() {
  std::unique_lock lock(mutex_);
  for (auto next_beat = RunningClock::now(); !closing_ && !decided_;) {
    const auto now = RunningClock::now();
    for (auto& [rank, peer] : peers_) listen(rank, peer);
    if (now >= next_beat) {
      send_status();
      notice_silence(now);
      next_beat = now + beat_;
    }
    if (alarm_ && !decided_) diagnose_when_ready(now);
    if (decided_) break;

    std::vector<int> descriptors = {waker_.reader.get()};
    for (const auto& [rank, peer] : peers_) {
      if (peer.wire) descriptors.push_back(peer.wire->descriptor());
    }
    lock.unlock();
    wait_for_input(descriptors,
                   std::min<RunningClock::duration>(next_beat - RunningClock::now(), RunningClock::kReadEvery));
    for (char byte = 0; read(waker_.reader.get(), &byte, 1) > 0;) continue;
    // So that thousands of ranks are heard in batches.
    std::this_thread::sleep_for(beat_ / 20);
    lock.lock();
  }
  lock.unlock();
  const std::scoped_lock handling(registry().mutex);
  if (decided_ && registry().handler) registry().handler(diagnosis_);
}

void Monitor::listen(int rank, Peer& peer) {
  if (!peer.wire) return;
  try {
    while (const auto message = peer.wire->receive()) {
      peer.heard = RunningClock::now();
      if (message->contains("status")) peer.status = message->at("status").get<Status>();
      if (peer.status.wait.peer >= std::ssize(setup_.hosts)) peer.status.wait.peer = -1;
      if (message->contains("alarm")) {
        auto alarm = message->at("alarm").get<Alarm>();
        alarm.rank = rank;
        take(alarm);
      }
      if (message->contains("diagnosis"))
        return decide(message->at("diagnosis").get<Diagnosis>(),
                      {message->at("prints").get<bool>() ? setup_.rank : -1});
    }
    if (!peer.wire->closed()) return;
  } catch (const nlohmann::json::exception&) {
    take({Alarm::Kind::Failure, rank, "its monitor sends messages of another form; run the same braid on all ranks"});
  }
  peer.wire.reset();
  if (!peer.status.done) take({Alarm::Kind::Death, rank});
}

Status Monitor::own_status() {
  Status status = setup_.record->status();
  // Another job numbers its ranks differently.
  const std::string& group = status.wait.group;
  if (group != setup_.job && !group.starts_with(setup_.job + "/")) status.wait.peer = -1;
  status.host = host_name();
  status.done = done_;
  status.oom = oom_.look();
  return status;
}

void Monitor::send_status() {
  const nlohmann::json message = {{"status", own_status()}};
  for (auto& [rank, peer] : peers_) {
    if (peer.wire && (done_ || !peer.wire->congested())) peer.wire->send(message);
  }
}

std::chrono::duration<double> Monitor::tolerated_silence() const {
  return stop_signal_came ? std::min<std::chrono::duration<double>>(setup_.timeout, 10s) : setup_.timeout;
}

void Monitor::notice_silence(RunningClock::time_point now) {
  const auto limit = std::max<std::chrono::duration<double>>(tolerated_silence(), 2s + beat_);
  for (const auto& [rank, peer] : peers_) {
    if (!done_ && !peer.status.done && now - peer.heard > limit)
      take({Alarm::Kind::Silence, rank, "a rank fell silent"});
  }
}

void Monitor::take(const Alarm& alarm) {
  if (alarm_ && (alarm_->is_cause() || !alarm.is_cause())) return;
  alarm_ = alarm;
  alarm_time_ = RunningClock::now();
}

void Monitor::diagnose_when_ready(RunningClock::time_point now) {
  // Long enough for every rank that can to be heard again, and for one that is failing to say why.
  RunningClock::duration patience = (2 * beat_) + 500ms;
  if (alarm_->kind == Alarm::Kind::Loss) patience += 1s;
  if (alarm_->kind == Alarm::Kind::Death) patience = 2 * beat_;
  if (alarm_->kind == Alarm::Kind::Failure) patience = 0s;
  if (setup_.rank != 0 && peers_[0].wire) patience += peers_[0].heard > alarm_time_ + beat_ ? 2s : 500ms;
  if (now < alarm_time_ + patience && patience > 0s) return;
  // Without rank 0 to tell them, the ranks must still give up at about the same time, so that they can save together.
  const bool has_lost_rank_zero = setup_.rank != 0 && peers_[0].wire && peers_[0].heard < alarm_time_ + beat_;
  if (has_lost_rank_zero && alarm_->kind == Alarm::Kind::Timeout &&
      now < peers_[0].heard + tolerated_silence() + patience)
    return;

  Evidence evidence{.alarm = *alarm_,
                    .hosts = setup_.hosts,
                    .timeout = (alarm_->kind == Alarm::Kind::Silence ? tolerated_silence() : setup_.timeout).count()};
  evidence.ranks[setup_.rank] = own_status();
  for (const auto& [rank, peer] : peers_) {
    evidence.ranks[rank] = peer.status;
    const bool unheard = !alarm_->is_cause() && peer.heard < alarm_time_ + beat_;
    if (!peer.status.done && (!peer.wire || unheard)) evidence.silent.push_back(rank);
  }
  Diagnosis diagnosis = diagnose(evidence);
  const std::set<int> speakers = find_speakers(diagnosis, setup_.hosts, setup_.rank == 0 && setup_.one_terminal);
  decide(std::move(diagnosis), speakers);
}

void Monitor::decide(Diagnosis diagnosis, const std::set<int>& speakers) {
  prints_diagnosis_ = speakers.contains(setup_.rank);
  diagnosis_ = std::move(diagnosis);

  setup_.before_reporting(diagnosis_);
  if (prints_diagnosis_) send_report({Report::Kind::Diagnosis, diagnosis_});
  for (auto& [rank, peer] : peers_) {
    if (setup_.rank == 0 && peer.wire)
      peer.wire->send({{"diagnosis", diagnosis_}, {"prints", speakers.contains(rank)}});
  }
  decided_ = true;
  changed_.notify_all();
}

}  // namespace braid::detail
