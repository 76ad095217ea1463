#include "job/data_files.h"

#include "job/run_outputs.h"

#include <fmt/ranges.h>

namespace braid::train {
namespace {

using Inputs = std::vector<data::Input>;

/// "'a', 'b', 'c' and 5 more".
std::string some_names(const Inputs& inputs) {
  constexpr size_t kMostNames = 10;
  std::vector<std::string> names;
  for (const data::Input& input : std::span(inputs).first(std::min(inputs.size(), kMostNames))) {
    names.push_back(fmt::format("'{}'", input.path.string()));
  }
  return fmt::format("{}{}", fmt::join(names, ", "),
                     inputs.size() > kMostNames ? fmt::format(" and {} more", inputs.size() - kMostNames) : "");
}

/// Removes the inputs with those fingerprints and returns them, unless that would leave none.
Inputs extract_unless_all(Inputs& inputs, const Fingerprints& fingerprints, RunCache& cache) {
  Inputs matching = extract_matching(inputs, fingerprints, cache);
  if (inputs.empty()) std::swap(inputs, matching);
  return matching;
}

}  // namespace

DataFiles DataFiles::find(const Config& config, const Options& options, RunCache& cache) {
  DataFiles files;
  const auto is_output = [&](const Config::Path& entry) {
    return is_output_of_a_run(entry, config.job.output) ||
           (options.rules == data::Rules::Current && is_log_or_model(entry));
  };
  using Topic = DataNotice::Topic;
  const auto list = [&](const std::string& key, const std::vector<Config::Path>& paths, data::Split split) {
    data::Listing listing =
        naming_key(key, [&] { return data::find_inputs(paths, {is_output, options.rules, split}); });
    const Topic topic = split == data::Split::Train ? Topic::Training : Topic::Other;
    for (const std::string& notice : listing.notices)
      files.notices.push_back({fmt::format("{}: {}", key, notice), topic});
    return std::move(listing.inputs);
  };
  files.training = list("data.path", config.data.path, data::Split::Train);
  Fingerprints validated_on;
  for (const auto& [name, paths] : config.validation_paths()) {
    files.validation.push_back({name, list(validation_key(name), paths, data::Split::Validation)});
    validated_on.merge(fingerprints_of(files.validation.back().inputs, cache));
  }

  Fingerprints unwanted = options.left_out;
  if (options.leave_out_validation) unwanted.insert(validated_on.begin(), validated_on.end());
  if (const Inputs left_out = extract_unless_all(files.training, unwanted, cache); !left_out.empty()) {
    files.left_out = fingerprints_of(left_out, cache);
    files.notices.push_back({"data.path: left out, as validation data: " + some_names(left_out), Topic::Training});
  }

  for (auto& [name, inputs, is_trained_on] : files.validation) {
    Inputs training = files.training;
    const Inputs in_both = extract_matching(training, fingerprints_of(inputs, cache), cache);
    if (in_both.empty()) continue;
    is_trained_on = extract_unless_all(inputs, fingerprints_of(in_both, cache), cache).empty();
    const char* const outcome = is_trained_on ? "the validation loss is not a held-out loss, since the run trains on"
                                              : "left out, as training data";
    files.notices.push_back({fmt::format("{}: {}: {}", validation_key(name), outcome, some_names(in_both)),
                             is_trained_on ? Topic::Overlap : Topic::Other});
  }
  return files;
}

}  // namespace braid::train
