#include "job/mixing.h"

#include "job/data_files.h"
#include "support/checksum.h"
#include "support/counted.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace braid::train {
namespace {

int64_t scaled(int64_t count, int64_t now, int64_t before) {
  return static_cast<int64_t>(static_cast<__int128>(count) * now / before);
}

/// A checksum of the span's length and of some of its tokens. A false match only moves the place where a source starts.
std::string identify(const data::Tokens& tokens, data::Span span) {
  constexpr int64_t kPlaces = 16;
  detail::Checksum checksum;
  checksum.add(std::to_string(span.size()));
  std::vector<int64_t> block(std::min<int64_t>(span.size(), 256));
  for (int64_t place = 0; place <= kPlaces; ++place) {
    tokens.read(span.begin + ((span.size() - std::ssize(block)) * place / kPlaces), block);
    checksum.add(fmt::to_string(fmt::join(block, " ")));
  }
  return checksum.text();
}

}  // namespace

void check_weights(const Config& config) {
  const std::vector<double>& weights = config.data.weights;
  if (weights.empty()) return;
  if (weights.size() != config.data.path.size()) {
    throw UsageError("data.weights has {}, but data.path has {}; give one weight for each path, in the same order",
                     detail::counted(std::ssize(weights), "number"),
                     detail::counted(std::ssize(config.data.path), "path"));
  }
  if (std::ranges::max(weights) == 0) throw UsageError("data.weights are all 0; give some path a weight above 0");
}

std::vector<int64_t> ends_of_sources(const Config& config, const std::vector<data::Input>& inputs,
                                     const std::vector<int64_t>& ends) {
  std::vector<int64_t> all(config.data.weights.size());
  if (all.empty()) return all;
  for (size_t input = 0; input < inputs.size(); ++input) all[inputs[input].source] = ends[input];
  for (size_t source = 0; source < all.size(); ++source) {
    if (all[source] > (source == 0 ? 0 : all[source - 1])) continue;
    throw UsageError(
        "data.weights: '{}' has no tokens of its own, since its files are empty, are validation data, or belong to an "
        "earlier path; remove it and its weight",
        config.data.path[source].string());
  }
  return all;
}

data::Mixture mix_sources(const Config& config, const Sampling& sampling, const TokenSet& set,
                          const data::Samples::Options& options, const std::vector<int64_t>& ends) {
  std::vector<data::Samples> sources;
  for (int64_t begin = 0; const int64_t end : ends) {
    data::Samples::Options own = options;
    std::vector<data::Span>& spans = own.spans.emplace();
    for (const data::Span& span : options.spans.value()) {
      if (span.begin < end && span.end > begin) spans.push_back({std::max(span.begin, begin), std::min(span.end, end)});
    }
    const std::string key = fmt::format("data.path '{}'", config.data.path[sources.size()].string());
    sources.push_back(naming_key(key, [&] { return sampling.open(set, own).samples; }));
    begin = end;
  }
  return {std::move(sources), data::Interleaving::of(config.data.weights)};
}

MixRecord record_of(const data::Mixture& mixture, std::vector<int64_t> ends) {
  MixRecord record{.ends = std::move(ends), .order = mixture.order()};
  for (int64_t begin = 0; const int64_t end : record.has_weights() ? record.ends : std::vector{mixture.tokens().size()})
    record.ids.push_back(identify(mixture.tokens(), {std::exchange(begin, end), end}));
  for (const data::Samples& source : mixture.sources()) record.samples.push_back(source.per_epoch());
  return record;
}

int64_t continue_known_sources(const MixRecord& saved, int64_t cursor, MixRecord& now, data::Mixture& mixture) {
  if (saved.ids.empty()) return 0;
  std::map<std::string, MixRecord::Position> positions = saved.removed;
  const std::vector<int64_t> taken = saved.order.taken_before(cursor);
  for (size_t source = 0; source < saved.ids.size(); ++source)
    positions.try_emplace(saved.ids[source], MixRecord::Position{taken[source], saved.samples[source]});
  now.removed = positions;
  for (const std::string& id : now.ids) now.removed.erase(id);
  if (!saved.has_weights() && !now.has_weights()) return 0;

  data::Interleaving order = mixture.order();
  int64_t known = 0;
  for (size_t source = 0; source < now.ids.size(); ++source) {
    const auto before = positions.find(now.ids[source]);
    if (before == positions.end()) continue;
    order.taken[source] = scaled(before->second.taken, now.samples[source], before->second.samples);
    ++known;
  }
  mixture.set_order(std::move(order));
  return known;
}

int64_t continue_sources(const MixRecord& saved, int64_t cursor, const MixRecord& now, data::Mixture& mixture) {
  const std::vector<int64_t>& samples = now.samples;
  data::Interleaving order = mixture.order();
  if (order.sums == saved.order.sums && samples == saved.samples) {
    mixture.set_order(saved.order);
    return cursor;
  }
  order.taken = saved.order.taken_before(cursor);
  for (size_t source = 0; source < samples.size(); ++source)
    order.taken[source] = scaled(order.taken[source], samples[source], saved.samples[source]);
  order.start = scaled(cursor, std::reduce(samples.begin(), samples.end()),
                       std::reduce(saved.samples.begin(), saved.samples.end()));
  mixture.set_order(order);
  return order.start;
}

std::string describe_weights(const MixRecord& record) {
  std::vector<std::string> shares;
  for (size_t source = 0; source < record.ends.size(); ++source)
    shares.push_back(fmt::format("{:g}%", 100 * record.order.share(source)));
  return shares.empty() ? "unset" : fmt::format("[{}]", fmt::join(shares, ", "));
}

}  // namespace braid::train
