#include "job/data_record.h"

namespace braid::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Span, begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Interleaving, sums, start, taken)

}  // namespace braid::data

namespace braid::train {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fingerprint, start, whole)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MixRecord, ends, ids, samples, order)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(DataRecord, rules, tokens, checksum, left_out, fraction, held_out,
                                                shift, packed, packed_samples, boundaries, date, mix)

std::string DataRecord::to_json() const { return nlohmann::json(*this).dump(); }

DataRecord DataRecord::from_json(std::string_view text) { return nlohmann::json::parse(text).get<DataRecord>(); }

}  // namespace braid::train
