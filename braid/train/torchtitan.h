#pragma once

#include <braid/train/settings.h>

#include <span>
#include <string>
#include <vector>

namespace braid::train {

/// What becomes of one of torchtitan's keys, or of all that begin with a name that ends in a dot.
struct TorchtitanKey {
  enum class Fate : uint8_t {
    Renamed,    ///< It is our key `ours`.
    Alias,      ///< It is the earlier name of torchtitan's key `ours`.
    Derived,    ///< Some of our keys follow from it.
    Only,       ///< It would change the result, and braid has only the values that `ours` lists.
    NoBearing,  ///< It changes nothing that braid computes.
  };

  std::string_view key;
  Fate fate;
  std::string_view ours = {};
  bool of_2024 = false;  ///< Whether only a file of May 2024 has it.
};

std::span<const TorchtitanKey> torchtitan_keys();

struct Translation {
  bool is_torchtitans = false;
  std::vector<std::string> notices;
};

/// If `file` is one of torchtitan's, replaces both lists with the settings of ours that give the same run. Otherwise it
/// only renames options. Throws a UsageError for a setting that braid cannot follow.
Translation translate_torchtitan(std::vector<Setting>& file, std::vector<Setting>& overrides);

}  // namespace braid::train
