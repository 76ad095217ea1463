#pragma once

#include <braid/error.h>

#include <gmock/gmock.h>

namespace braid::test {

/// Matches a callable that throws `E` with every one of `parts` in its message.
template <typename E = UsageError, typename... Parts>
auto throws(const Parts&... parts) {
  return ::testing::ThrowsMessage<E>(::testing::AllOf(::testing::HasSubstr(parts)...));
}

}  // namespace braid::test
