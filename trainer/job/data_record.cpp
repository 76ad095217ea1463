#include "job/data_record.h"

#include <braid/error.h>

#include "support/json.h"

namespace braid::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Span, begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Interleaving, sums, start, taken)

}  // namespace braid::data

namespace braid::train {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fingerprint, start, whole)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MixRecord::Position, taken, samples)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(MixRecord, ends, ids, samples, order, removed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(DataRecord, rules, tokens, checksum, left_out, fraction, held_out,
                                                shift, packed, packed_samples, boundaries, date, mix)

namespace {

/// Throws unless every number but the fraction is a count that sums and products cannot overflow.
void check_counts(const nlohmann::json& json) {
  constexpr int64_t kMostCount = int64_t{1} << 56;
  if (json.is_number() && (detail::whole_number(json) < 0 || json > kMostCount))
    throw Error("{} is no count", json.dump());
  if (!json.is_structured()) return;
  for (const auto& item : json.items()) {
    if (item.key() != "fraction") check_counts(item.value());
  }
}

bool fits_together(const MixRecord& mix) {
  const size_t sources = mix.ids.size();
  const auto& [sums, start, taken] = mix.order;
  if (std::ranges::any_of(mix.removed, [](const auto& source) { return source.second.samples == 0; })) return false;
  if (sources == 0) return mix.ends.empty() && taken.empty();
  return (mix.ends.empty() ? sources == 1 : mix.ends.size() == sources) && mix.samples.size() == sources &&
         taken.size() == sources && sums.size() == sources + 1 && std::ranges::is_sorted(sums) && sums.front() == 0 &&
         sums.back() > 0 && std::ranges::min(mix.samples) > 0;
}

}  // namespace

std::string DataRecord::to_json() const { return nlohmann::json(*this).dump(); }

DataRecord DataRecord::from_json(std::string_view text) {
  const nlohmann::json json = detail::parse_json_object(text, "trainer.data");
  try {
    check_counts(json);
    auto record = json.get<DataRecord>();
    if (!fits_together(record.mix)) throw Error("its sources do not fit together");
    return record;
  } catch (const std::exception& error) {
    throw DamagedCheckpoint("'trainer.data' does not describe a run's data: {}", error.what());
  }
}

}  // namespace braid::train
