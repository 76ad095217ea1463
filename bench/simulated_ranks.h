#pragma once

// Thousands of ranks on one machine, for measuring the code that coordinates them. Only the network is simulated.

#include "comm/connection.h"

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <pthread.h>

#include <atomic>
#include <ctime>
#include <thread>

namespace braid::bench {

inline double cpu_seconds(clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + (1e-9 * static_cast<double>(now.tv_nsec));
}

inline std::shared_ptr<detail::Session> session_of(int rank, int ranks) {
  auto session = std::make_shared<detail::Session>();
  session->rank = rank;
  session->size = ranks;
  session->options.timeout = std::chrono::hours(1);
  return session;
}

inline Group group_over(std::shared_ptr<detail::Transport> transport, const std::shared_ptr<detail::Session>& session) {
  return {std::make_shared<detail::Connection>(
              detail::Connection{.roster = detail::whole_job(session),
                                 .transport = std::move(transport),
                                 .group_log = session->record->add_group("world", "world")}),
          "world"};
}

/// Runs `body` on a thread for each rank.
inline void on_threads(int ranks, const std::function<void(int rank)>& body) {
  // Small stacks without guard pages, since a process may have only 65,530 mappings.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 512 << 10);
  pthread_attr_setguardsize(&attributes, 0);
  pthread_setattr_default_np(&attributes);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(body, rank);
}

/// A store that counts the bytes of the keys and values that pass through it.
class CountingStore : public c10d::HashStore {
 public:
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    bytes += key.size() + value.size();
    HashStore::set(key, value);
  }
  std::vector<uint8_t> get(const std::string& key) override {
    std::vector<uint8_t> value = HashStore::get(key);
    bytes += key.size() + value.size();
    return value;
  }
  std::vector<std::vector<uint8_t>> multiGet(const std::vector<std::string>& keys) override {
    std::vector<std::vector<uint8_t>> values(keys.size());
    std::ranges::transform(keys, values.begin(), [this](const std::string& key) { return get(key); });
    return values;
  }
  int64_t add(const std::string& key, int64_t value) override {
    bytes += key.size() + (2 * sizeof value);
    return HashStore::add(key, value);
  }
  bool check(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) bytes += key.size();
    return HashStore::check(keys);
  }

  std::atomic<size_t> bytes = 0;
};

/// For a rank whose peers all say what it says.
class EchoTransport : public detail::Transport {
 public:
  Future start(detail::Request request) override {
    if (request.operation == Operation::AllGather)
      request.outputs[0].view({-1, request.inputs[0].numel()}).copy_(request.inputs[0]);
    return {};
  }
};

/// The collectives of control.h among threads, all of which share this object. The last thread to come does the work.
class ThreadTransport : public detail::Transport {
 public:
  explicit ThreadTransport(int ranks) : requests_(ranks) {}

  Future start(detail::Request request) override {
    const double start = cpu_seconds();
    const int round = round_;
    requests_[rank] = &request;
    if (++arrived_ == std::ssize(requests_)) {
      carry_out();
      arrived_ = 0;
      ++round_;
      round_.notify_all();
    }
    round_.wait(round);
    seconds_inside += cpu_seconds() - start;
    return {};
  }

  static inline thread_local int rank = 0;
  static inline thread_local double seconds_inside = 0;

 private:
  void carry_out() const {
    const detail::Request& root = *requests_[requests_[0]->peer];
    const auto row = [&](const at::Tensor& whole, size_t index) {
      return whole.view({std::ssize(requests_), -1})[static_cast<int64_t>(index)];
    };
    for (size_t index = 0; index < requests_.size(); ++index) {
      const detail::Request& own = *requests_[index];
      if (root.operation == Operation::Gather) row(root.outputs[0], index).copy_(own.inputs[0].flatten());
      if (root.operation == Operation::Scatter) own.outputs[0].copy_(row(root.inputs[0], index));
      if (root.operation != Operation::AllReduce) continue;
      root.outputs[0].copy_(root.reduce == Reduce::Max ? root.outputs[0].maximum(own.outputs[0])
                                                       : root.outputs[0].minimum(own.outputs[0]));
    }
    if (root.operation != Operation::AllReduce && root.operation != Operation::Broadcast) return;
    for (const detail::Request* own : requests_) own->outputs[0].copy_(root.outputs[0]);
  }

  std::vector<const detail::Request*> requests_;
  std::atomic<int> arrived_ = 0;
  std::atomic<int> round_ = 0;
};

}  // namespace braid::bench
