#pragma once

#include <string>

namespace braid::detail {

/// 64 bits from the system's source of randomness, as 16 hexadecimal digits.
std::string random_name();

}  // namespace braid::detail
