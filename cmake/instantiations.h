// Uses the templates that many sources use, so that clang instantiates them once, in the precompiled header.

#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace braid::precompiled {

inline std::string use_json(const std::string& text) {
  nlohmann::json value = nlohmann::json::parse(text);
  value["key"] = {{"text", text}, {"count", value.at("count").get<int64_t>()}, {"size", value.value("size", 0.0)}};
  return value == value.at(0) ? value.get<std::string>() : value.dump();
}

}  // namespace braid::precompiled
