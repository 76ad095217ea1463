#pragma once

#include <braid/error.h>

#include "config/config.h"
#include "job/held_out.h"

namespace braid::train {

/// A sentence for the user about a job's data.
struct DataNotice {
  /// An overlap is validation data that the job also trains on.
  enum class Topic : uint8_t { Training, Overlap, Other };

  std::string text;
  Topic topic = Topic::Other;
};

/// The files that a job trains on and validates on.
struct DataFiles {
  struct Options {
    data::Rules rules = data::Rules::Current;
    Fingerprints left_out;             ///< Files that are never trained on.
    bool leave_out_validation = true;  ///< False for a resumed run, which may have been trained on them.
  };

  struct Validation {
    std::string name;  ///< As in `Config::validation_paths`.
    std::vector<data::Input> inputs;
    bool is_trained_on = false;  ///< Whether a file is among the training files too.
  };

  /// Lists data.path and the validation sets. A file that both have is only validated on, unless no other is left to
  /// train on. Throws a UsageError that names the key.
  static DataFiles find(const Config& config, const Options& options, RunCache& cache);

  std::vector<data::Input> training;
  std::vector<Validation> validation;
  Fingerprints left_out;  ///< The files of data.path that are not in `training`.
  std::vector<DataNotice> notices;
};

/// The key of the validation set with that name.
inline std::string validation_key(const std::string& name) {
  return name.empty() ? "validation.path" : "validation.sets." + name;
}

/// An error whose message begins with the key that it is about.
struct KeyedError : UsageError {
  using UsageError::UsageError;
};

/// Returns `open()`, and puts `key` before the message of any UsageError that does not begin with a key of its own.
template <typename Open>
auto naming_key(std::string_view key, const Open& open) {
  try {
    return open();
  } catch (const KeyedError&) {
    throw;
  } catch (const UsageError& error) {
    throw KeyedError("{}: {}", key, error.what());
  }
}

}  // namespace braid::train
