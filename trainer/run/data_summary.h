#pragma once

#include "data/counts.h"
#include "data/mixture.h"

#include <string>

namespace braid::train {

/// Lines for a job's summary on its records, and on what its samples of `seq_len` positions make of them.
std::string describe_records(const data::Counts& counts, const data::Mixture& samples, int64_t seq_len);

}  // namespace braid::train
