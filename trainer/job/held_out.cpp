#include "job/held_out.h"

#include "data/counts.h"
#include "data/formats.h"
#include "data/stream.h"
#include "support/checksum.h"

#include <algorithm>
#include <map>

namespace braid::train {
namespace {

std::string checksum_of_start(const data::Input& input) {
  constexpr size_t kStart = 4096;  // Checkpoints hold this checksum, so the number never changes.
  const std::string start =
      (input.kind == data::Input::Kind::Tokens ? data::first_bytes : data::first_text)(input.path);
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

bool have_same_tokens(const data::Tokens& one, int64_t start, const data::Tokens& other, int64_t other_start,
                      int64_t count) {
  constexpr int64_t kLargestBlock = 1 << 16;
  for (int64_t done = 0, block = 64; done < count; done += block, block = kLargestBlock) {
    std::vector<int64_t> first(std::min(block, count - done));
    std::vector<int64_t> second(first.size());
    one.read(start + done, first);
    other.read(other_start + done, second);
    if (first != second) return false;
  }
  return true;
}

/// The last position of `span`, its end included, at which a record begins. `span.begin` if there is no other.
int64_t last_record_start(const data::Records& records, data::Span span) {
  constexpr int64_t kBlock = 4096;
  for (int64_t end = span.end; end > span.begin; end -= kBlock) {
    const auto starts = records.tokens.record_ends({std::max(end - kBlock, span.begin), end}, records.separator);
    if (!starts.empty()) return starts.back();
  }
  return span.begin;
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

std::vector<data::Span> inputs_with_same_tokens(const TokenSet& training, const TokenSet& validation) {
  constexpr int64_t kStart = 16;  // An input with fewer tokens is no validation set.
  const auto start_of = [](const data::Tokens& tokens, int64_t begin) {
    std::vector<int64_t> start(kStart);
    tokens.read(begin, start);
    return start;
  };
  std::multimap<std::vector<int64_t>, data::Span> by_start;
  std::set<int64_t> lengths;
  for (int64_t begin = 0; const int64_t end : validation.ends) {
    if (end - begin > kStart) {
      by_start.emplace(start_of(validation.tokens, begin), data::Span{begin, end});
      lengths.insert({end - begin - 1, end - begin, end - begin + 1});
    }
    begin = end;
  }

  std::vector<data::Span> spans;
  for (int64_t next = 0; const int64_t end : training.ends) {
    const data::Span own{std::exchange(next, end), end};
    const int64_t length = own.end - own.begin;
    if (!lengths.contains(length)) continue;
    const auto is_same = [&](const auto& entry) {
      const int64_t other = entry.second.end - entry.second.begin;
      return std::abs(length - other) <= 1 && have_same_tokens(training.tokens, own.begin, validation.tokens,
                                                               entry.second.begin, std::min(length, other));
    };
    const auto [first, last] = by_start.equal_range(start_of(training.tokens, own.begin));
    if (std::any_of(first, last, is_same)) spans.push_back(own);
  }
  return spans;
}

std::vector<data::Span> united(std::vector<data::Span> spans, const std::vector<data::Span>& more) {
  spans.insert(spans.end(), more.begin(), more.end());
  std::ranges::sort(spans, {}, &data::Span::begin);
  std::vector<data::Span> all;
  for (const data::Span& span : spans) {
    if (all.empty() || span.begin >= all.back().end) all.push_back(span);
    all.back().end = std::max(all.back().end, span.end);
  }
  return all;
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

std::vector<data::Span> of_whole_records(const data::Records& records, int64_t seq_len) {
  std::vector<data::Span> spans;
  for (int64_t floor = 0; const data::Span& span : records.spans) {
    const auto has_kept_record = [&](data::Span part) {
      return data::Counts::of({records.tokens, {part}, records.separator}, seq_len, /*packed=*/true).trained > 0;
    };
    int64_t begin = last_record_start(records, {floor, span.begin});
    for (int64_t end = span.end; begin > floor && !has_kept_record({begin, end});) {
      end = std::exchange(begin, last_record_start(records, {floor, begin - 1}));
    }
    if (begin == floor) continue;
    spans.push_back({begin, span.end});
    floor = span.end;
  }
  return spans;
}

}  // namespace braid::train
