#include "tests/mock/machine.h"

#include <fmt/format.h>

#include <stdexcept>

namespace braid::mock {

Machine& Machine::get() {
  static auto* const machine = new Machine();  // A static tensor may outlive any destructor.
  return *machine;
}

void Machine::reset(const Options& options) {
  const Lock lock(mutex_);
  ++resets_;
  options_ = options;
  report_ = {};
  gpus_ = std::vector<Gpu>(kGpus);
  busy_.clear();
  meetings_.clear();
}

Options Machine::options() {
  const Lock lock(mutex_);
  return options_;
}

Report Machine::report() {
  const Lock lock(mutex_);
  return report_;
}

Timeline Machine::take_timeline(int gpu) {
  const Lock lock(mutex_);
  return std::exchange(gpus_.at(gpu).timeline, {});
}

size_t Machine::take_peak_bytes(int gpu) {
  const Lock lock(mutex_);
  return std::exchange(gpus_.at(gpu).peak, gpus_.at(gpu).allocated);
}

bool Machine::host_comes_to_a_wait(int gpu, std::chrono::seconds patience) {
  Lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return !gpus_.at(gpu).timeline.host_waits.empty(); });
}

size_t Machine::unfinished_kernels(int gpu) {
  const Lock lock(mutex_);
  size_t count = 0;
  for (const Stream& stream : gpus_.at(gpu).streams) count += stream.queue.size();
  return count;
}

int Machine::next_pool_stream(int gpu, bool high_priority) {
  const Lock lock(mutex_);
  const int pool = high_priority ? 1 : 0;
  return 1 + (pool * kPoolStreams) + (gpus_.at(gpu).taken_from_pool[pool]++ % kPoolStreams);
}

Clock Machine::clock_of(StreamId stream) const {
  Clock clock = gpus_.at(stream.gpu).streams[stream.stream].clock;
  merge(clock, gpus_[stream.gpu].host);
  return clock;
}

bool Machine::is_idle(StreamId stream) {
  const Lock lock(mutex_);
  throw_if_failed(stream.gpu);
  return covers(gpus_[stream.gpu].finished, clock_of(stream));
}

void Machine::launch(StreamId stream, Kernel kernel) {
  Lock lock(mutex_);
  throw_if_failed(stream.gpu);
  Gpu& gpu = gpus_[stream.gpu];
  // This wait orders nothing, since CUDA does not promise it.
  if (gpu.loaded.insert(kernel.name + kernel.variant).second || options_.every_launch_blocks) {
    Clock idle{};
    for (int other = 0; other < kStreams; ++other) idle[other] = gpu.streams[other].clock[other];
    block_host(lock, stream.gpu, {"it needs an idle GPU to launch " + kernel.name, idle},
               [&] { return covers(gpu.finished, idle); });
  }
  kernel.clock = clock_of(stream);
  const uint32_t number = ++kernel.clock[stream.stream];
  size_t bytes = 0;
  for (const auto& [block, begin, end, writes, moved] : kernel.accesses) {
    bytes += moved;
    const auto rival = block->add({begin, end, writes, stream.stream, number, kernel.name}, kernel.clock);
    if (!rival) continue;
    fail(fmt::format("race on GPU {}: {} on {} {} memory that {} on {} {}, and does not wait for that kernel",
                     stream.gpu, kernel.name, describe_stream(stream.stream), writes ? "writes" : "reads",
                     rival->kernel, describe_stream(rival->stream), rival->writes ? "writes" : "reads"));
    throw_if_failed(stream.gpu);
  }
  if (kernel.meeting) kernel.meeting->members.at(stream.gpu).stream = stream.stream;
  gpu.timeline.launches.push_back({kernel.name, stream.stream, kernel.clock, bytes});
  gpu.streams[stream.stream].clock = kernel.clock;
  gpu.streams[stream.stream].queue.push_back(std::move(kernel));
  busy_.insert(stream);
  advance();
}

Clock Machine::record(StreamId stream) {
  const Lock lock(mutex_);
  return clock_of(stream);
}

bool Machine::is_done(int gpu, const Clock& event) {
  const Lock lock(mutex_);
  return covers(gpus_.at(gpu).finished, event);
}

void Machine::make_wait(StreamId stream, const Clock& event) {
  const Lock lock(mutex_);
  merge(gpus_.at(stream.gpu).streams[stream.stream].clock, event);
}

void Machine::synchronize(int gpu, const Clock& event) {
  Lock lock(mutex_);
  Gpu& own = gpus_.at(gpu);
  if (covers(own.host, event)) return;
  own.timeline.host_waits.push_back(own.timeline.launches.size());
  changed_.notify_all();
  block_host(lock, gpu, {"it synchronises", event}, [&] { return covers(own.finished, event); });
  merge(own.host, event);
  std::erase_if(own.downloads, [&](const auto& download) {
    if (covers(own.host, download.first)) download.second();
    return covers(own.host, download.first);
  });
}

void Machine::after_host_waits(StreamId stream, std::function<void()> land) {
  const Lock lock(mutex_);
  gpus_.at(stream.gpu).downloads.emplace_back(clock_of(stream), std::move(land));
}

std::shared_ptr<Block> Machine::allocate(StreamId stream, size_t bytes) {
  const Lock lock(mutex_);
  Gpu& gpu = gpus_.at(stream.gpu);
  gpu.peak = std::max(gpu.peak, gpu.allocated += bytes);
  std::shared_ptr<Block> block = gpu.pools.take(stream.stream, bytes, gpu.finished);
  if (!block) block = std::make_shared<Block>(Block{std::vector<std::byte>(bytes), stream.gpu, stream.stream, resets_});
  // All ones are NaN, so that nothing gets away with reading memory before it is written.
  if (!block->in_use_at(gpu.finished)) std::ranges::fill(block->bytes, std::byte{0xFF});
  return block;
}

void Machine::record_stream(Block& block, int stream) {
  const Lock lock(mutex_);
  if (stream != block.stream) block.recorded.insert(stream);
}

// The next allocation may get the block, so a kernel that its new owner would not wait for is a race already.
void Machine::free(std::shared_ptr<Block> block) {
  const Lock lock(mutex_);
  if (block->machine != resets_) return;
  gpus_.at(block->gpu).allocated -= block->bytes.size();
  Clock recorded{};
  for (const int stream : block->recorded) merge(recorded, clock_of({block->gpu, stream}));
  Clock reuse = clock_of({block->gpu, block->stream});
  merge(reuse, recorded);
  if (const auto rival = block->in_use_at(reuse)) {
    fail(fmt::format("race on GPU {}: memory goes back to the pool of {} while {} on {} may still use it", block->gpu,
                     describe_stream(block->stream), rival->kernel, describe_stream(rival->stream)));
  }
  Pools& pools = gpus_[block->gpu].pools;
  pools.give_back(std::move(block), recorded);
}

std::shared_ptr<Meeting> Machine::find_meeting(const std::string& name, const std::vector<int>& gpus) {
  const Lock lock(mutex_);
  const auto found = meetings_.try_emplace(name, std::make_shared<Meeting>(), gpus.size()).first;
  std::shared_ptr<Meeting> meeting = found->second.first;
  for (const int gpu : gpus) meeting->members.try_emplace(gpu);
  if (--found->second.second == 0) meetings_.erase(found);
  return meeting;
}

void Machine::meet_hosts(int gpu, const std::shared_ptr<Meeting>& meeting, const std::string& purpose,
                         const bool& aborted) {
  Lock lock(mutex_);
  meeting->members.at(gpu).running = true;
  changed_.notify_all();
  block_host(lock, gpu, {purpose, {}, meeting}, [&] {
    const auto has_come = [](const auto& member) { return member.second.running; };
    return aborted ||
           (options_.network != Options::Network::NeverConnects && std::ranges::all_of(meeting->members, has_come));
  });
}

void Machine::abort(bool& aborted) {
  update([&] {
    const bool is_first = report_.stalls.empty();
    for (int gpu = 0; is_first && gpu < kGpus; ++gpu) {
      if (gpus_[gpu].host_wait) report_.stalls += CycleSearch(*this).chain_from_host(gpu) + "\n";
    }
    aborted = true;
  });
}

void Machine::update(const std::function<void()>& change) {
  const Lock lock(mutex_);
  change();
  advance();
  changed_.notify_all();
}

void Machine::add_fault(const std::string& fault) {
  const Lock lock(mutex_);
  fail(fault);
}

void Machine::note_waits(const std::vector<std::string>& waits) {
  const Lock lock(mutex_);
  report_.waits.insert(waits.begin(), waits.end());
}

bool Machine::is_removed(const std::string& wait) {
  const Lock lock(mutex_);
  return wait == options_.removed_wait;
}

void Machine::block_host(Lock& lock, int gpu, HostWait wait, const std::function<bool()>& is_over) {
  gpus_[gpu].host_wait = std::move(wait);
  while (report_.fault.empty() && !is_over()) {
    if (const std::string cycle = CycleSearch(*this).from_host(gpu); !cycle.empty()) {
      fail(cycle);
    } else {
      changed_.wait(lock);
    }
  }
  gpus_[gpu].host_wait.reset();
  throw_if_failed(gpu);
}

void Machine::throw_if_failed(int gpu) const {
  if (!report_.fault.empty()) throw std::runtime_error(report_.fault);
  if (!gpus_.at(gpu).error.empty()) throw std::runtime_error(gpus_[gpu].error);
}

void Machine::fail(const std::string& fault) {
  if (report_.fault.empty()) report_.fault = fault;
  changed_.notify_all();
}

void Machine::advance() {
  bool met = false;
  for (bool moved = true; moved;) {
    moved = false;
    for (auto stream = busy_.begin(); stream != busy_.end();) {
      const auto& queue = gpus_[stream->gpu].streams[stream->stream].queue;
      for (; !queue.empty(); moved = true) {
        met |= queue.front().meeting != nullptr;
        if (!try_run(stream->gpu, stream->stream)) break;
      }
      stream = queue.empty() ? busy_.erase(stream) : std::next(stream);
    }
  }
  // Only a kernel of NCCL's can have held up a host.
  if (met) changed_.notify_all();
}

bool Machine::try_run(int gpu, int stream) {
  Gpu& own = gpus_[gpu];
  const Kernel& kernel = own.streams[stream].queue.front();
  Clock before = kernel.clock;
  --before[stream];
  if (!covers(own.finished, before)) return false;

  Meeting* const meeting = kernel.meeting.get();
  if (meeting != nullptr && !meeting->done && !*kernel.aborted) {
    Meeting::Member& self = meeting->members.at(gpu);
    self.running = true;
    const auto matches = [&](const auto& other) { return other.second.running && other.second.call == self.call; };
    if (options_.network != Options::Network::Works || !std::ranges::all_of(meeting->members, matches)) return false;
    meeting->carry_out();
    meeting->done = true;
  }
  if (meeting != nullptr && !meeting->done) meeting->members.at(gpu).call = "aborted";
  try {
    if (kernel.run && (meeting == nullptr || !meeting->done) && own.error.empty()) kernel.run();
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    own.error = "device-side assert triggered";
  }
  ++own.finished[stream];
  own.streams[stream].queue.pop_front();
  return true;
}

Report report() { return Machine::get().report(); }

size_t take_peak_bytes(int gpu) { return Machine::get().take_peak_bytes(gpu); }

Timeline take_timeline(int gpu) { return Machine::get().take_timeline(gpu); }

bool host_comes_to_a_wait(int gpu, std::chrono::seconds patience) {
  return Machine::get().host_comes_to_a_wait(gpu, patience);
}

size_t unfinished_kernels(int gpu) { return Machine::get().unfinished_kernels(gpu); }

}  // namespace braid::mock
