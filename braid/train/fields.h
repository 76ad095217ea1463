#pragma once

#include <braid/train/config.h>

#include <limits>
#include <string>
#include <variant>
#include <vector>

namespace braid::train {

/// One key of a job: all that parsing, printing and `--help` know about it.
struct Field {
  using Target = std::variant<bool*, int64_t*, double*, std::string*, Config::Path*, std::vector<std::string>*,
                              std::vector<Config::Path>*, std::vector<int64_t>*>;

  /// The numbers from `least` to `most`.
  struct Range {
    double least = 0;
    double most = std::numeric_limits<double>::max();
  };

  std::string key;
  Target target;
  std::string fallback;  ///< The default, as on the command line. Empty for none.
  std::string help;
  Range range;
  std::vector<std::string> choices;  ///< For a string.
};

/// The table of keys, bound to the members of `config`.
std::vector<Field> fields(Config& config);

}  // namespace braid::train
