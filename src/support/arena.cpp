#include "support/arena.h"

#include <braid/error.h>

#include "support/resource_limits.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

namespace braid::detail {
namespace {

constexpr size_t kArenaLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;

constexpr size_t in_whole(size_t unit, size_t bytes) { return (bytes + unit - 1) / unit * unit; }

void* reserve_memory(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void give_back(char* start, size_t bytes) {
  const size_t skipped = -std::bit_cast<uintptr_t>(start) % kHugePage;
  if (bytes > skipped) madvise(start + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_DONTNEED);
}

}  // namespace

Arena::~Arena() {
  for (const auto& [start, bytes] : mappings_) munmap(start, bytes);
}

void* Arena::allocate(size_t bytes) {
  // A few lines more, or tensors of round sizes would all compete for the same sets of the cache.
  bytes = in_whole(kArenaLine, bytes) + (5 * kArenaLine);
  const std::scoped_lock lock(mutex_);
  char* start = nullptr;
  if (const auto fit = gaps_by_size_.lower_bound({bytes, nullptr}); fit != gaps_by_size_.end()) {
    const size_t size = fit->first;
    start = fit->second;
    remove_gap(gaps_.find(start));
    if (size > bytes) add_gap(start + bytes, size - bytes);
  } else {
    start = take_from_top(bytes);
  }
  used_.emplace(start, bytes);
  return start;
}

char* Arena::take_from_top(size_t bytes) {
  if (bytes > room_) {
    // Gaps join only within a mapping, so mappings are large, unless untouched memory counts against a limit.
    const size_t ample = memory_is_limited() ? size_t{32} << 20 : std::max(extent_, size_t{1} << 30);
    size_t size = in_whole(kHugePage, std::max(bytes, ample));
    void* mapping = reserve_memory(size);
    if (mapping == MAP_FAILED) {
      size = in_whole(kHugePage, bytes);
      mapping = reserve_memory(size);
    }
    if (mapping == MAP_FAILED) {
      throw Error("out of memory: tensors have taken {} MB, and the system refuses {} MB more", mapped_ >> 20,
                  size >> 20);
    }
    madvise(mapping, size, MADV_HUGEPAGE);
    mappings_.emplace_back(mapping, size);
    if (room_ > 0) add_gap(top_, room_);
    top_ = static_cast<char*>(mapping);
    room_ = size;
    mapped_ += size;
  }
  room_ -= bytes;
  extent_ = std::max(extent_, mapped_ - room_);
  return std::exchange(top_, top_ + bytes);
}

bool Arena::release(void* memory) {
  const std::scoped_lock lock(mutex_);
  const auto block = used_.extract(memory);
  if (!block) return false;
  auto* start = static_cast<char*>(memory);
  size_t bytes = block.mapped();
  if (const auto after = gaps_.find(start + bytes); after != gaps_.end()) {
    bytes += after->second;
    remove_gap(after);
  }
  const auto next = gaps_.lower_bound(start);
  if (const auto before = next == gaps_.begin() ? gaps_.end() : std::prev(next);
      before != gaps_.end() && before->first + before->second == start) {
    start = before->first;
    bytes += before->second;
    remove_gap(before);
  }
  if (start + bytes == top_) {
    top_ = start;
    room_ += bytes;
  } else {
    add_gap(start, bytes);
  }
  return true;
}

void Arena::add_gap(char* start, size_t bytes) {
  gaps_.emplace(start, bytes);
  gaps_by_size_.emplace(bytes, start);
}

void Arena::remove_gap(std::map<char*, size_t>::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

size_t Arena::extent() const {
  const std::scoped_lock lock(mutex_);
  return extent_;
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [start, bytes] : gaps_) give_back(start, bytes);
  give_back(top_, room_);
}

}  // namespace braid::detail
