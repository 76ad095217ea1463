#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

/// `text` with its ASCII letters in lower case.
std::string lowercase(std::string_view text);

/// The choice that is the fewest edits away from `given`, letter case aside. `choices` must not be empty.
std::string nearest(std::string_view given, const std::vector<std::string>& choices);

/// The end of an error message: "did you mean 'x'? The choices are x, y, z". A long list is left out, and so is a guess
/// that has nothing in common with `given`.
std::string suggest(std::string_view given, const std::vector<std::string>& choices);

/// The index of `given` among `choices`, in any letter case. Throws a UsageError about an "unknown `what`" otherwise.
size_t choose(std::string_view what, std::string_view given, const std::vector<std::string>& choices);

}  // namespace braid::detail
