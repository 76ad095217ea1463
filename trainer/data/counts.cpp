#include "data/counts.h"

#include "data/packing.h"
#include "support/checksum.h"

#include <map>

namespace braid::data {
namespace {

/// The least length that `percent` of the records do not exceed, given how many have each length.
int64_t percentile(const std::map<int64_t, int64_t>& lengths, int64_t records, int64_t percent) {
  int64_t seen = 0;
  for (const auto& [length, count] : lengths) {
    seen += count;
    if (seen * 100 >= records * percent) return length;
  }
  return 0;
}

void add_fit(Counts& counts, const Fit& fit) {
  using enum Fit::Outcome;
  counts.trained += fit.trained;
  counts.positions += std::max<int64_t>(fit.kept.size() - 1, 0);
  counts.split += int{fit.outcome == Split};
  counts.cut += int{fit.outcome == Cut};
  counts.too_long += int{fit.outcome == TooLong};
  counts.untrained += int{fit.outcome == Untrained};
  if (fit.outcome != Split) counts.needed = std::max(counts.needed, fit.needed);
}

}  // namespace

Counts Counts::of(const Records& records, int64_t seq_len, bool packed) {
  Counts counts;
  MaskReader mask(records.tokens);
  if (records.tokens.file_without_index() && !records.separator) {
    for (const Span& span : records.spans) {
      counts.tokens += span.size();
      counts.trained += mask.trained_in(span).count;
    }
    return counts;
  }

  std::map<int64_t, int64_t> lengths;
  detail::Checksum boundaries;
  records.for_each("counting records", [&](Span record) {
    if (packed) {
      add_fit(counts, Fit::of(record, seq_len, mask));
    } else {
      counts.trained += mask.trained_in(record).count;
      counts.split += int{(counts.tokens % seq_len) + record.size() - 1 > seq_len};
    }
    ++counts.records;
    ++lengths[record.size()];
    counts.tokens += record.size();
    boundaries.add({reinterpret_cast<const char*>(&record.end), sizeof(record.end)});
  });
  counts.shortest = percentile(lengths, counts.records, 0);
  counts.median = percentile(lengths, counts.records, 50);
  counts.percentile_95 = percentile(lengths, counts.records, 95);
  counts.longest = percentile(lengths, counts.records, 100);
  for (const auto& [length, count] : lengths) {
    counts.attended += static_cast<double>(length * count) / static_cast<double>(counts.tokens) *
                       static_cast<double>(std::min(length, seq_len));
  }
  counts.boundaries = boundaries.text();
  return counts;
}

}  // namespace braid::data
