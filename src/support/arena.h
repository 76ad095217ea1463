#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

namespace braid::detail {

/// Hands out memory in whole cache lines, from the smallest gap that fits, and from the free top only if none does, so
/// that a step that is repeated is placed alike. Gaps that touch become one. Any thread may use it.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Throws an Error if the kernel refuses.
  void* allocate(size_t bytes);
  /// Returns false if the memory is not this arena's.
  bool release(void* memory);

  /// The most bytes that have been in use and in gaps.
  size_t extent() const;
  /// Lets the kernel take the pages that are free.
  void trim();

 private:
  char* take_from_top(size_t bytes);
  void add_gap(char* start, size_t bytes);
  void remove_gap(std::map<char*, size_t>::iterator gap);

  mutable std::mutex mutex_;
  std::unordered_map<void*, size_t> used_;
  std::map<char*, size_t> gaps_;
  std::set<std::pair<size_t, char*>> gaps_by_size_;
  std::vector<std::pair<void*, size_t>> mappings_;
  char* top_ = nullptr;  // From here on, the last mapping is free.
  size_t room_ = 0;
  size_t mapped_ = 0;
  size_t extent_ = 0;
};

}  // namespace braid::detail
