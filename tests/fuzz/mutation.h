#pragma once

#include <random>
#include <string>

namespace braid::fuzz {

/// Puts an awkward value in the place of a number, a string or a list, or else changes a byte or cuts the input short.
/// Changes of bytes alone seldom leave JSON or TOML valid.
std::string mutated(std::string input, std::minstd_rand& random);

}  // namespace braid::fuzz
