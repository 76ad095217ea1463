#include "tests/mock/memory.h"

#include <fmt/format.h>

namespace braid::mock {

std::string describe_stream(int stream) {
  return stream == 0 ? "the default stream" : fmt::format("stream {}", stream);
}

std::optional<Block::Use> Block::add(const Use& use, const Clock& clock) {
  for (const Use& earlier : uses) {
    const bool conflicts = (use.writes || earlier.writes) && use.begin < earlier.end && earlier.begin < use.end;
    if (conflicts && clock[earlier.stream] < earlier.number) return earlier;
  }
  // Whatever would race with one of these also races with the new use.
  std::erase_if(uses, [&](const Use& earlier) {
    return use.begin <= earlier.begin && earlier.end <= use.end && (use.writes || !earlier.writes) &&
           clock[earlier.stream] >= earlier.number;
  });
  uses.push_back(use);
  return std::nullopt;
}

std::optional<Block::Use> Block::in_use_at(const Clock& clock) const {
  const auto found = std::ranges::find_if(uses, [&](const Use& use) { return clock[use.stream] < use.number; });
  return found == uses.end() ? std::nullopt : std::optional(*found);
}

std::shared_ptr<Block> Pools::take(int stream, size_t bytes, const Clock& finished) {
  auto& blocks = free_[{stream, bytes}];
  for (size_t i = blocks.size(); i-- > 0;) {
    const Clock after = blocks[i].second;
    if (!covers(finished, after)) continue;
    std::shared_ptr<Block> block = std::move(blocks[i].first);
    blocks.erase(blocks.begin() + static_cast<ptrdiff_t>(i));
    std::erase_if(block->uses, [&](const Block::Use& use) { return after[use.stream] >= use.number; });
    return block;
  }
  return nullptr;
}

void Pools::give_back(std::shared_ptr<Block> block, const Clock& after) {
  block->recorded.clear();
  free_[{block->stream, block->bytes.size()}].emplace_back(std::move(block), after);
}

}  // namespace braid::mock
