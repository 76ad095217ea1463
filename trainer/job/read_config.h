#pragma once

// The first of the four steps that a job's settings go through: reading (here), checking (check.h), joining the other
// ranks (join.h) and planning the layout (layout.h, or plan/plan.h for parallel.auto). This header has no LibTorch in
// it.

#include "config/config.h"

namespace braid::train {

/// Reads the arguments of `braid train`: a TOML job file, and `--section.key VALUE` or `--section.key=VALUE`, which
/// override the file. Both may be torchtitan's. Paths become absolute. Throws a UsageError for an unknown key or a bad
/// value.
Config load_config(std::vector<std::string> arguments);

/// The job with more options on its command line. The job file is not read again, since it may have changed.
Config with_options(const Config& config, const std::vector<std::string>& options);

/// The architectures and flavours that the trainer has.
ModelChoices model_choices();

}  // namespace braid::train
