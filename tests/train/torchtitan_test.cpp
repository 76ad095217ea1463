#include "tests/train/job_folder.h"

#include <gtest/gtest.h>

namespace braid::test {
namespace {

TEST(Torchtitan, EachFlavourHasTheSizeOfTheReleasedModel) {
  const JobFolder folder;
  for (const auto& [name, flavor, billions] : {std::tuple("qwen3", "0.6B", 0.6),
                                               {"qwen3", "1.7B", 1.72},
                                               {"qwen3", "4B", 4.02},
                                               {"qwen3", "8B", 8.19},
                                               {"qwen3", "14B", 14.8},
                                               {"qwen3", "32B", 32.8},
                                               {"qwen3", "30B-A3B", 30.5},
                                               {"qwen3", "235B-A22B", 235},
                                               {"deepseek_v3", "16B --model.flavour deepseek-v3", 15.7},
                                               {"deepseek_v3", "236B --model.flavour deepseek-v3", 236},
                                               {"deepseek_v3", "671B", 671}}) {
    folder.write_job(fmt::format("model.name = '{}'", name));
    const train::Model model = train::make_model(folder.load(fmt::format("--model.flavor {}", flavor)));
    EXPECT_NEAR(model.parameter_count / 1e9, billions, billions / 100) << flavor;
  }
}

TEST(Torchtitan, DeepSeekV3MasksDocumentsAndScalesRopeOnlyForLongSamples) {
  const JobFolder folder;
  folder.write_job("model = {name = 'deepseek_v3', flavor = '671B'}");
  for (const int64_t length : {4096, 4097}) {
    const train::Config config = folder.load(fmt::format("--training.seq_len {}", length));
    const DecoderConfig model = train::make_model(config).decoder;
    EXPECT_TRUE(config.data.document_mask);
    EXPECT_EQ(model.rope_scaling.has_value(), length > 4096);
    EXPECT_EQ(model.experts.value().routing.balance_loss, 0);
  }
}

}  // namespace
}  // namespace braid::test
