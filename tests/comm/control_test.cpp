#include <braid/comm/control.h>

#include "tests/comm/backends.h"
#include "tests/helpers/errors.h"

namespace braid::test {
namespace {

class Control : public BackendTest {};
BRAID_ON_EACH_BACKEND(Control);

TEST_P(Control, TextsOfAnyLengthAndBytesArriveWhole) {
  const std::vector<std::string> texts = {std::string("a\0\xFF", 3), "", std::string(300'000, 'c')};
  for (const int size : {1, 3}) {
    on(size, [&](const Group& world) {
      const std::vector<std::string> all(texts.begin(), texts.begin() + size);
      const std::vector<std::string> on_first = world.rank() == 0 ? all : std::vector<std::string>();
      EXPECT_TRUE(gather_text(world, texts[world.rank()]) == on_first);
      EXPECT_TRUE(scatter_text(world, on_first) == texts[world.rank()]);
      for (int root = 0; root < size; ++root)
        EXPECT_TRUE(broadcast_text(world, texts[world.rank()], root) == texts[root]);
      EXPECT_EQ(scatter_text(world, gather_text(world, "")), "");
    });
  }
  EXPECT_THAT([&] { scatter_text(Group(), texts); }, throws("3 texts", "1 ranks"));
}

TEST_P(Control, EveryRankThrowsTheLowestRanksErrorWithItsType) {
  on(3, [](const Group& world) {
    const auto fail_on_two_ranks = [&] {
      if (world.rank() == 1) throw DamagedCheckpoint("first");
      if (world.rank() == 2) throw Error("second");
    };
    EXPECT_THAT([&] { run_on_all_ranks(world, fail_on_two_ranks); }, throws<DamagedCheckpoint>("first"));
    EXPECT_THAT([&] { run_on_rank_zero(world, [] { throw UsageError("misused"); }); }, throws("misused"));
    EXPECT_THAT([&] { run_on_rank_zero(world, [] { throw std::range_error("plain"); }); }, throws<Error>("plain"));
    EXPECT_EQ(text_from_rank_zero(world, [&] { return fmt::format("rank {}", world.rank()); }), "rank 0");
  });
}

}  // namespace
}  // namespace braid::test
