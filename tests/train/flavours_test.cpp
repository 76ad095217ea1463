#include "hub/model.h"

#include <gmock/gmock.h>

namespace braid::train {
namespace {

TEST(Flavours, AMixtureHasTheParametersOfTheModelThatItIsNamedAfter) {
  // As transformers counts them.
  const std::map<std::string, double> counts = {{"mixtral-8x7B", 46'702'792'704},  {"mixtral-8x22B", 140'620'634'112},
                                                {"qwen3-30B-A3B", 30'532'122'624}, {"qwen3-235B-A22B", 235'093'634'560},
                                                {"olmoe-1B-7B", 6'919'161'856},    {"deepseek-v3", 671'026'404'352}};
  for (const auto& [flavour, count] : counts) {
    Config config;
    config.model.flavour = flavour;
    config.training.seq_len = 4096;
    EXPECT_EQ(make_model(config).parameter_count, count) << flavour;
  }
}

}  // namespace
}  // namespace braid::train
