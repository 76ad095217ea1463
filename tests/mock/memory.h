#pragma once

#include "tests/mock/mock.h"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>

namespace braid::mock {

inline void merge(Clock& clock, const Clock& other) {
  std::ranges::transform(clock, other, clock.begin(), std::ranges::max);
}

inline bool covers(const Clock& clock, const Clock& other) {
  return std::ranges::equal(clock, other, std::greater_equal());
}

std::string describe_stream(int stream);

/// A piece of a GPU's memory, which remembers the kernels that have used it, also under its earlier owners.
struct Block {
  struct Use {
    size_t begin = 0;
    size_t end = 0;
    bool writes = false;
    int stream = 0;
    uint32_t number = 0;  ///< Of the kernel in its stream.
    std::string kernel = {};
  };

  /// Notes a use by a kernel that comes after `clock`. Returns an earlier use with which it races, if there is one.
  std::optional<Use> add(const Use& use, const Clock& clock);
  /// A use that `clock` does not come after, if there is one.
  std::optional<Use> in_use_at(const Clock& clock) const;

  std::vector<std::byte> bytes;
  int gpu = 0;
  int stream = 0;          ///< The stream in whose pool the block is.
  uint64_t machine = 0;    ///< How often the mock had been reset when the block was made.
  std::set<int> recorded;  ///< The streams that `record_stream` has named since the block was allocated.
  std::vector<Use> uses;
};

/// A GPU's caching allocator. A freed block is used again at once, and before any other, by the stream that it is for.
class Pools {
 public:
  /// A free block, or null. `finished` has the kernels that the GPU has run.
  std::shared_ptr<Block> take(int stream, size_t bytes, const Clock& finished);
  /// Frees the block, which is not used again until the GPU has come to `after`.
  void give_back(std::shared_ptr<Block> block, const Clock& after);

 private:
  std::map<std::pair<int, size_t>, std::vector<std::pair<std::shared_ptr<Block>, Clock>>> free_;
};

}  // namespace braid::mock
