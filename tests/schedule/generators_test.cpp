#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>

#include <gtest/gtest.h>

namespace braid::schedule {
namespace {

TEST(Generators, EveryShapeCompiles) {
  for (const std::string& name : names()) {
    for (int ranks = 1; ranks <= 5; ++ranks) {
      for (int microbatches = 1; microbatches <= 17; ++microbatches) {
        const Schedule compiled = compile(generate(name, {ranks, microbatches}));
        EXPECT_EQ(compiled.microbatches(), microbatches);
        EXPECT_EQ(compile(parse_csv(to_csv(compiled), name)), compiled);
        EXPECT_FALSE(compile(forward_only(compiled)).trains());
      }
    }
  }
}

}  // namespace
}  // namespace braid::schedule
