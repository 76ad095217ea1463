#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace braid::detail::shm {

constexpr size_t kCacheLine = 64;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

using Bytes = std::span<std::byte>;

/// A queue of bytes in shared memory, from one rank to one other. Both ends move in whole cache lines, so every run
/// of bytes starts aligned, and no element is cut by the wrap.
class Ring {
 public:
  /// The bytes that have ever been written and read.
  struct Counters {
    alignas(kCacheLine) std::atomic<uint64_t> written;
    alignas(kCacheLine) std::atomic<uint64_t> read;
  };

  Ring(Counters& counters, Bytes data) : counters_(&counters), data_(data) {}

  /// The longest run that the sender can fill now.
  Bytes writable() const {
    const uint64_t written = counters_->written.load(std::memory_order_relaxed);
    return run(written, data_.size() - (written - counters_->read.load(std::memory_order_acquire)));
  }

  /// The longest run that the receiver can take now.
  Bytes readable() const {
    const uint64_t read = counters_->read.load(std::memory_order_relaxed);
    return run(read, counters_->written.load(std::memory_order_acquire) - read);
  }

  void wrote(size_t bytes) const { advance(counters_->written, bytes); }
  void read(size_t bytes) const { advance(counters_->read, bytes); }

 private:
  Bytes run(uint64_t position, size_t most) const {
    const size_t offset = position % data_.size();
    return data_.subspan(offset, std::min(most, data_.size() - offset));
  }

  static void advance(std::atomic<uint64_t>& counter, size_t bytes) {
    counter.store(counter.load(std::memory_order_relaxed) + round_up(bytes, kCacheLine), std::memory_order_release);
  }

  Counters* counters_;
  Bytes data_;
};

}  // namespace braid::detail::shm
