#include <braid/base/checksum.h>
#include <braid/data/formats.h>
#include <braid/data/stream.h>
#include <braid/train/held_out.h>

#include <algorithm>

namespace braid::train {
namespace {

std::string checksum_of_start(const data::Input& input) {
  constexpr size_t kStart = 4096;  // Checkpoints hold this checksum, so the number never changes.
  std::string start;
  if (input.kind == data::Input::Kind::Tokens) {
    start = data::first_bytes(input.path);
  } else {
    for (data::TextStream stream(input.path, kStart); start.size() < kStart && stream.read(start);) continue;
  }
  return detail::checksum(start.substr(0, kStart));
}

std::string checksum_of_whole(const data::Input& input, RunCache& cache) {
  if (input.kind == data::Input::Kind::Tokens) return cache.checksum_of(input.path);
  return cache.remember("text", {input.path}, [&] {
    detail::Checksum checksum;
    data::TextStream stream(input.path);
    for (std::string text; stream.read(text); text.clear()) checksum.add(text);
    return checksum.text();
  });
}

bool matches(const data::Input& input, const Fingerprints& fingerprints, RunCache& cache) {
  Fingerprint own{.start = checksum_of_start(input)};
  const auto nearest = fingerprints.lower_bound(own);
  if (nearest == fingerprints.end() || nearest->start != own.start) return false;
  own.whole = checksum_of_whole(input, cache);
  return fingerprints.contains(own);
}

}  // namespace

Fingerprints fingerprints_of(const std::vector<data::Input>& inputs, RunCache& cache) {
  Fingerprints fingerprints;
  for (const data::Input& input : inputs) {
    if (file_size(input.path) > 0) fingerprints.insert({checksum_of_start(input), checksum_of_whole(input, cache)});
  }
  return fingerprints;
}

std::vector<data::Input> extract_matching(std::vector<data::Input>& inputs, const Fingerprints& fingerprints,
                                          RunCache& cache) {
  if (fingerprints.empty()) return {};
  const auto tail = std::ranges::stable_partition(
      inputs, [&](const data::Input& input) { return !matches(input, fingerprints, cache); });
  std::vector<data::Input> matching(tail.begin(), tail.end());
  inputs.erase(tail.begin(), tail.end());
  return matching;
}

std::vector<data::Span> last_share_of_each(const std::vector<data::Input>& inputs, const std::vector<int64_t>& ends,
                                           double fraction, int64_t least) {
  std::vector<data::Span> spans;
  int64_t begin = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto share = static_cast<int64_t>(fraction * static_cast<double>(ends[i] - begin));
    const bool ends_source = i + 1 == inputs.size() || inputs[i + 1].source != inputs[i].source;
    if (share < least && !ends_source) continue;
    if (share > 0) spans.push_back({ends[i] - share, ends[i]});
    begin = ends[i];
  }
  return spans;
}

}  // namespace braid::train
