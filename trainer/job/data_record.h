#pragma once

#include "data/mixture.h"
#include "job/held_out.h"

#include <map>
#include <string>
#include <vector>

namespace braid::train {

/// The sources of a run. Without data.weights, all of its data is one source.
struct MixRecord {
  /// How many samples a source has given, and how many an epoch of it had then.
  struct Position {
    int64_t taken = 0;
    int64_t samples = 0;
  };

  bool has_weights() const { return !ends.empty(); }

  std::vector<int64_t> ends;     ///< With data.weights, the number of tokens after each source.
  std::vector<std::string> ids;  ///< What each source is recognised by among other data.
  std::vector<int64_t> samples;  ///< The samples in an epoch of each.
  data::Interleaving order;
  std::map<std::string, Position> removed;  ///< The sources that the run has had before, by their ids.
};

/// What a checkpoint holds about a run's data: enough to recognise the data wherever it is, and to cut it into the same
/// samples.
struct DataRecord {
  data::Rules rules = data::Rules::Current;
  int64_t tokens = 0;     ///< How many data.path has, the held-out ones included.
  std::string checksum;   ///< Their `Tokens::Digest`.
  Fingerprints left_out;  ///< The files of data.path that are not trained on, since they were validated on.
  double fraction = 0;    ///< The validation.fraction that chose `held_out`.
  std::vector<data::Span> held_out;
  int64_t shift = 0;           ///< See `Samples::Options`. It is 0 until a resumed run changes training.seq_len.
  bool packed = false;         ///< Whether the samples are whole records.
  int64_t packed_samples = 0;  ///< How many of them an epoch has, if they are.
  std::string boundaries;      ///< `Counts::boundaries`, if the samples depend on them.
  std::string date;            ///< The day that a chat template is told of, if it asks.
  MixRecord mix;

  std::string to_json() const;
  static DataRecord from_json(std::string_view text);
};

}  // namespace braid::train
