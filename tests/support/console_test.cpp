#include "support/console.h"

#include "support/resource_limits.h"
#include "tests/helpers/errors.h"

#include <cstdio>
#include <iostream>

namespace braid::detail {
namespace {

TEST(Printable, KeepsOrdinaryTextInAnyScript) {
  // With a no-break space, an ideographic space, and the joiners that Persian and emoji need.
  for (const char* text : {"a \"b\" \\n\n\tc", "café\u00A0日本語\u3000한국어", "\u0645\u06CC\u200C\u0631\u0648\u0645",
                           "👩\u200D🔬 \U0001FAE9"}) {
    EXPECT_EQ(printable(text), text);
  }
}

TEST(Printable, SpellsOutControlCharactersAndWhatIsNotUtf8) {
  EXPECT_EQ(printable(std::string_view("\x1b[2J\r\a\0\x7f", 8)), R"(\x1b[2J\x0d\x07\x00\x7f)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");
  EXPECT_EQ(printable("\xff\x9b é \xe6\x97"), R"(\xff\x9b é \xe6\x97)");
  EXPECT_EQ(printable("\xe6z\xc0\x9b\xed\xa0\x80\xf4\x90\x80\x80"), R"(\xe6z\xc0\x9b\xed\xa0\x80\xf4\x90\x80\x80)");
}

TEST(CheckOutputDeathTest, NoticesAFailedWriteThatWentThroughIostream) {
  const auto write_to_full_disk = [] {
    if (std::freopen("/dev/full", "w", stdout) == nullptr) std::_Exit(2);
    std::cout << "lost" << std::flush;
    try {
      check_output();
    } catch (const Error& error) {
      write_notice(error.what());
      std::_Exit(1);
    }
  };
  EXPECT_EXIT(write_to_full_disk(), testing::ExitedWithCode(1), "cannot write to standard output");
}

TEST(ResourceLimits, AFailedAllocationIsPutInWords) {
  EXPECT_THAT(with_limit_named(std::bad_alloc().what()), testing::StartsWith("out of memory"));
}

}  // namespace
}  // namespace braid::detail
