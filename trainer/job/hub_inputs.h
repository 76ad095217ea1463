#pragma once

// The model and the tokenizer that a job names on the Hugging Face hub. Each function fills `Config::hub`, and sets
// model.revision to the commit, so that resolved.toml repeats the run.

#include <braid/checkpoint/state.h>
#include <braid/comm/group.h>

#include "config/config.h"

namespace braid::train {

enum class Purpose : uint8_t {
  Plan,    ///< Reads the model's config.json alone.
  Start,   ///< Starts from the model, whatever job.output holds.
  Resume,  ///< Resumes the run in job.output if there is one, and otherwise starts.
};

/// Collective. Rank 0 settles the commits and downloads what its cache lacks, and then the other ranks do so for the
/// same commits. That may take any time without a timeout.
///
/// A run that is resumed with the names that it was saved with keeps their commits. It takes the model and the
/// tokenizer from its checkpoint, so it needs neither the hub nor the cache, unless a key that bears on them has
/// changed.
Config with_hub_inputs(Config config, Purpose purpose, const Group& world = Group());

/// Stores the job's names and commits with each checkpoint of `state`, for `with_hub_inputs`.
void annotate_with_hub_inputs(State& state, const Config& config);

}  // namespace braid::train
