#include <braid/base/checksum.h>
#include <braid/data/formats.h>
#include <braid/train/held_out.h>

#include <algorithm>

namespace braid::train {
namespace {

std::string checksum_of_start(const std::filesystem::path& file) {
  constexpr size_t kStart = 4096;  // Checkpoints hold this checksum, so the number never changes.
  return detail::checksum(data::first_bytes(file).substr(0, kStart));
}

bool matches(const std::filesystem::path& file, const Fingerprints& fingerprints, RunCache& cache) {
  Fingerprint own{.size = static_cast<int64_t>(file_size(file))};
  auto nearest = fingerprints.lower_bound(own);
  if (nearest == fingerprints.end() || nearest->size != own.size) return false;
  own.start = checksum_of_start(file);
  nearest = fingerprints.lower_bound(own);
  if (nearest == fingerprints.end() || nearest->start != own.start) return false;
  own.whole = cache.checksum_of(file);
  return fingerprints.contains(own);
}

}  // namespace

Fingerprints fingerprints_of(const std::vector<data::Input>& inputs, RunCache& cache) {
  Fingerprints fingerprints;
  for (const data::Input& input : inputs) {
    const auto size = static_cast<int64_t>(file_size(input.path));
    if (size > 0) fingerprints.insert({size, checksum_of_start(input.path), cache.checksum_of(input.path)});
  }
  return fingerprints;
}

std::vector<data::Input> extract_matching(std::vector<data::Input>& inputs, const Fingerprints& fingerprints,
                                          RunCache& cache) {
  if (fingerprints.empty()) return {};
  const auto tail = std::ranges::stable_partition(
      inputs, [&](const data::Input& input) { return !matches(input.path, fingerprints, cache); });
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
