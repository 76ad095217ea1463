#include "support/json.h"

#include "tests/helpers/errors.h"

namespace braid::detail {
namespace {

TEST(Json, LimitsNestingAndCountsNoBracketInAString) {
  const auto nested = [](size_t depth) {
    return R"({"a\\": "\"]]", "b": )" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_EQ(parse_json_object(nested(32), "a.json").size(), 2);
  EXPECT_THAT([&] { parse_json_object(nested(33), "a.json"); }, test::throws("a.json", "32 levels"));
  EXPECT_EQ(parse_json_object(R"({"a": "\")" + std::string(99, '{') + R"("})", "a.json").size(), 1);
  EXPECT_THAT([] { parse_json_object(R"({"a": "\)", "a.json"); }, test::throws("a.json", "bad JSON"));
}

TEST(Json, AWholeNumberHasNoFractionAndFitsIn64Bits) {
  const auto whole = [](const char* text) { return whole_number(nlohmann::json::parse(text)); };
  EXPECT_EQ(whole("9223372036854775807"), INT64_MAX);
  EXPECT_EQ(whole("-3e2"), -300);
  for (const char* text : {"9223372036854775808", "1e19", "0.5", "true", "null", R"("1")"})
    EXPECT_THROW(whole(text), nlohmann::json::type_error) << text;
}

// A parser that is quadratic in an object's size would outlast the test's timeout.
TEST(Json, ReadsAnObjectOfManyObjects) {
  constexpr int kEntries = 400'000;
  std::string text = "{";
  for (int i = 0; i < kEntries; ++i) text += '"' + std::to_string(i) + R"(":{},)";
  text.back() = '}';
  EXPECT_EQ(parse_json_object(text, "a.json").size(), kEntries);
}

}  // namespace
}  // namespace braid::detail
