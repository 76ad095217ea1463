#pragma once

// data.weights: each entry of data.path is a source, which gives its own share of the samples.

#include "data/mixture.h"
#include "job/data_record.h"
#include "job/sampling.h"

namespace braid::train {

/// Throws a UsageError unless data.weights fits data.path.
void check_weights(const Config& config);

/// The number of tokens after each source, where `ends` is that after each input. Empty without data.weights.
std::vector<int64_t> ends_of_sources(const Config& config, const std::vector<data::Input>& inputs,
                                     const std::vector<int64_t>& ends);

/// The samples of `options`, divided among the sources that end at `ends`.
data::Mixture mix_sources(const Config& config, const Sampling& sampling, const TokenSet& set,
                          const data::Samples::Options& options, const std::vector<int64_t>& ends);

/// The record of `mixture`, whose sources end at `ends`.
MixRecord record_of(const data::Mixture& mixture, std::vector<int64_t> ends);

/// For other data than the `saved` run's: lets those sources of `mixture` that the run had too continue where they were
/// at its `cursor`, and notes its other sources in `now` as removed. Returns how many sources continue.
int64_t continue_known_sources(const MixRecord& saved, int64_t cursor, MixRecord& now, data::Mixture& mixture);

/// Lets each source of `mixture` continue where it was at `cursor` of the run that `saved` describes, although the
/// weights or the length of a sample may have changed. Returns the cursor to continue at.
int64_t continue_sources(const MixRecord& saved, int64_t cursor, const MixRecord& now, data::Mixture& mixture);

/// "75%, 25%", or "unset".
std::string describe_weights(const MixRecord& record);

}  // namespace braid::train
