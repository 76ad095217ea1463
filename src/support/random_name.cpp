#include "support/random_name.h"

#include <fmt/format.h>

#include <random>

namespace braid::detail {

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace braid::detail
