#include <braid/base/error.h>
#include <braid/base/json.h>

namespace braid::detail {

nlohmann::json parse_json_object(std::string_view text, const std::filesystem::path& file) {
  using Json = nlohmann::json;
  constexpr int kDeepest = 32;
  const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    if (depth > kDeepest) throw UsageError("'{}' has JSON nested more than {} levels deep", file.string(), kDeepest);
    return true;
  };
  try {
    Json parsed = Json::parse(text, limit_depth);
    if (!parsed.is_object()) throw UsageError("'{}' must hold a JSON object", file.string());
    return parsed;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw UsageError("'{}' has bad JSON:{}", file.string(), message.substr(message.find(']') + 1));
  }
}

}  // namespace braid::detail
