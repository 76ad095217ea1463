#include <braid/schedule/draw.h>
#include <braid/schedule/generators.h>

#include <gmock/gmock.h>

#include <string>

namespace braid::schedule {
namespace {

using ::testing::HasSubstr;

TEST(Draw, TextNamesTheActionsAndDotsIdleTime) {
  EXPECT_EQ(to_text(simulate(generate("1F1B", {2, 2})), 80),
            "rank 0  0F0 0F1 ........0B0---- ....0B1----\n"
            "rank 1  ....1F0 1B0---- 1F1 1B1---- ........\n");
}

TEST(Draw, TextWrapsIntoBands) {
  EXPECT_EQ(to_text(simulate(generate("1F1B", {1, 4})), 44),
            "rank 0  0F0 0B0---- 0F1 0B1---- 0F2 0B2----\n\n"
            "rank 0  0F3 0B3----\n");
}

TEST(Draw, ALongStepIsShrunk) {
  const Simulation run = simulate(generate("GPipe", {1, 20'000}));
  EXPECT_EQ(to_text(run, 56), "rank 0  " + std::string(16, 'F') + std::string(32, 'B') + "\n");
  EXPECT_LT(to_svg(run, "").size(), 250'000);
}

TEST(Draw, ActionsMayTakeNoTime) {
  EXPECT_EQ(to_text(simulate(generate("ZB-H1", {1, 1}), {{.input = 0}}), 80), "rank 0  0F0 0W0\n");
  EXPECT_EQ(to_text(simulate(generate("ZB-H1", {1, 1}), {{0, 0, 0}}), 80), "rank 0  ....\n");
}

TEST(Draw, SvgShowsEveryActionAndKeepsItsTitleText) {
  const Schedule schedule = generate("DualPipeV", {2, 4});
  const std::string svg = to_svg(simulate(schedule), "<b>&");
  EXPECT_THAT(svg, HasSubstr("&#60;b&#62;&#38;"));
  for (const auto& actions : schedule.ranks) {
    for (const Action& action : actions) EXPECT_THAT(svg, HasSubstr("<title>" + to_string(action) + "</title>"));
  }
}

}  // namespace
}  // namespace braid::schedule
