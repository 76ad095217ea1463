#pragma once

#include <string>
#include <string_view>

namespace braid::detail {

/// `text` as it must be written to stay text in HTML or XML, between tags or in an attribute. What those cannot hold is
/// spelt out: control characters other than the line end, and bytes that are not UTF-8.
std::string markup_text(std::string_view text);

}  // namespace braid::detail
