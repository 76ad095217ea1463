#include "run/data_summary.h"

#include "support/counted.h"

#include <fmt/format.h>

namespace braid::train {
namespace {

double percent(int64_t part, int64_t whole) { return 100 * static_cast<double>(part) / static_cast<double>(whole); }

std::string describe_packing(const data::Counts& counts, int64_t samples, int64_t seq_len) {
  std::string text = fmt::format("{} of whole records, {:.1f}% full; {} cut, {} dropped",
                                 detail::counted(samples, "sample"), percent(counts.positions, samples * seq_len),
                                 detail::counted(counts.cut, "record"), counts.too_long + counts.untrained);
  if (counts.split > 0)
    text += fmt::format("; {} split into several samples", detail::counted(counts.split, "long document"));
  return text;
}

std::string describe_stream(const data::Counts& counts, int64_t samples, int64_t seq_len) {
  std::string text = fmt::format("{} of one stream", detail::counted(samples, "sample"));
  if (counts.records > 0) text += fmt::format("; {} split between samples", detail::counted(counts.split, "record"));
  if (const int64_t rest = counts.tokens - 1 - (samples * seq_len); rest > 0)
    text += fmt::format("; the last {} left out, for want of a whole sample", detail::counted(rest, "token"));
  return text;
}

}  // namespace

std::string describe_records(const data::Counts& counts, const data::Mixture& samples, int64_t seq_len) {
  std::string text;
  if (counts.records > 0) {
    text = fmt::format("records {}, of {} to {} tokens; median {}, 95% within {}\n", counts.records, counts.shortest,
                       counts.longest, counts.median, counts.percentile_95);
  }
  text += fmt::format("tokens  {}, of which {} ({:.1f}%) count in the loss\n", counts.tokens, counts.trained,
                      percent(counts.trained, counts.tokens));
  return text + fmt::format("packing {}\n", samples.is_packed()
                                                ? describe_packing(counts, samples.sample_count(), seq_len)
                                                : describe_stream(counts, samples.sample_count(), seq_len));
}

}  // namespace braid::train
