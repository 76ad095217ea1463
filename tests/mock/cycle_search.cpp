#include "tests/mock/machine.h"

#include <fmt/format.h>

namespace braid::mock {

std::string CycleSearch::visit(StreamId waiter) {
  if (cleared_.contains(waiter)) return "";
  if (const auto again = std::ranges::find(path_, waiter); again != path_.end()) {
    std::string cycle = "deadlock: ";
    for (auto link = again; link != path_.end(); ++link) cycle += describe(*link) + ", which waits for ";
    return cycle + describe(waiter);
  }
  path_.push_back(waiter);
  for (const StreamId next : awaited_by(waiter)) {
    if (std::string cycle = visit(next); !cycle.empty()) return cycle;
  }
  path_.pop_back();
  cleared_.insert(waiter);
  return "";
}

std::string CycleSearch::chain_from_host(int gpu) const {
  std::string chain = describe({gpu, kHost});
  std::set<StreamId> seen;
  for (auto next = awaited_by({gpu, kHost}); !next.empty() && seen.insert(next[0]).second; next = awaited_by(next[0]))
    chain += ", which waits for " + describe(next[0]);
  return chain;
}

std::vector<StreamId> CycleSearch::awaited_by(StreamId waiter) const {
  const Machine::Gpu& gpu = machine_.gpus_[waiter.gpu];
  std::vector<StreamId> awaited;
  const auto add = [&](const Clock& event, const Meeting* meeting) {
    for (int stream = 0; stream < kStreams; ++stream) {
      if (stream != waiter.stream && gpu.finished[stream] < event[stream]) awaited.push_back({waiter.gpu, stream});
    }
    if (meeting == nullptr || !meeting->members.at(waiter.gpu).running) return;
    for (const auto& [peer, member] : meeting->members) {
      if (peer != waiter.gpu && !member.running) awaited.push_back({peer, member.stream.value_or(kHost)});
    }
  };
  if (waiter.stream == kHost) {
    if (gpu.host_wait) add(gpu.host_wait->event, gpu.host_wait->meeting.get());
  } else if (const auto& queue = gpu.streams[waiter.stream].queue; !queue.empty()) {
    add(queue.front().clock, queue.front().meeting.get());
  }
  return awaited;
}

std::string CycleSearch::describe(StreamId waiter) const {
  const Machine::Gpu& gpu = machine_.gpus_[waiter.gpu];
  if (waiter.stream == kHost)
    return fmt::format("the host of GPU {} ({})", waiter.gpu,
                       gpu.host_wait ? gpu.host_wait->purpose : "it is busy, or waits for another host");
  return fmt::format("{} on {} of GPU {}", gpu.streams[waiter.stream].queue.front().name,
                     describe_stream(waiter.stream), waiter.gpu);
}

}  // namespace braid::mock
