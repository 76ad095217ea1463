#pragma once

#include "config/settings.h"

#include <string>
#include <vector>

namespace braid::train {

struct Translation {
  bool is_torchtitans = false;
  std::vector<std::string> notices;
};

/// If `file` is one of torchtitan's, replaces both lists with the settings of ours that give the same run. Otherwise it
/// only renames options. Throws a UsageError that lists the settings that braid cannot follow.
Translation translate_torchtitan(std::vector<Setting>& file, std::vector<Setting>& overrides);

}  // namespace braid::train
