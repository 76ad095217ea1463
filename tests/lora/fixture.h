#pragma once

#include <braid/lora/lora.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

namespace braid::test {

/// Gives every B values that depend only on its name. While B is zero, so is the gradient of A.
inline void fill_ups(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    if (!parameter.name().ends_with("lora_B.weight")) continue;
    parameter.assign(0.2 * random(parameter.shape(), std::hash<std::string>()(parameter.name()) % 100000));
  }
}

inline std::vector<std::string> names_of(const Parameters& parameters) {
  std::vector<std::string> names;
  for (const Parameter& parameter : parameters) names.push_back(parameter.name());
  return names;
}

}  // namespace braid::test
