#include <braid/schedule/generators.h>

#include "job/layout.h"
#include "plan/choices.h"
#include "plan/search.h"
#include "tests/train/job_folder.h"

#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace braid::test {
namespace {

constexpr const char* kPlannedDense = "model = {dim = 512, layers = 4, heads = 4, vocabulary = 999}";
constexpr const char* kPlannedMixture =
    "model = {architecture = 'deepseek_v3', dim = 512, layers = 4, heads = 4, experts = 5, vocabulary = 999}";

train::Machine planned_machine(double memory) {
  return {.ranks_per_host = 2,
          .memory = memory,
          .product_flops = 1e11,
          .attention_flops = 5e10,
          .memory_bytes = 1e10,
          .inside = {1e-5, 2e-10},
          .between = {5e-5, 2e-9}};
}

/// The fastest time of each family of layouts, from a simulation of every one of them.
std::vector<double> simulate_all(const train::Model& model, const train::Config& config,
                                 const train::Machine& machine) {
  const Layers layers = model.layers();
  const train::FinestLayers finest = train::finest_layers(model, layers);
  std::map<std::string, double> fastest;
  for (const train::Choice& choice : train::all_choices(model, config, machine)) {
    const train::Estimator estimator(model, config, machine, choice);
    for (const std::string& name : choice.pp == 1 ? std::vector<std::string>{"1F1B"} : schedule::names()) {
      // A schedule that can have two stages on a rank is another one if it has only one.
      for (const int depth : choice.pp == 1 ? std::vector{1} : std::vector{2, 1}) {
        std::optional<schedule::Schedule> made;
        try {
          made = schedule::generate(
              name, {static_cast<int>(choice.pp), static_cast<int>(choice.microbatches(config)), depth});
        } catch (const UsageError&) {
          continue;
        }
        if (made->stages() > std::ssize(layers)) break;
        const auto points = train::balanced_split_points(layers, made->placement());
        const train::Estimate estimate = estimator.simulate(train::cut_into_stages(model, finest, points), *made);
        if (estimate.memory <= machine.memory) {
          double& least = fastest.try_emplace(choice.describe() + name, INFINITY).first->second;
          least = std::min(least, estimate.seconds);
        }
        break;
      }
    }
  }
  std::vector<double> seconds;
  for (const auto& family : fastest) seconds.push_back(family.second);
  std::ranges::sort(seconds);
  return seconds;
}

TEST(Plan, FindsWhatAnExhaustiveSearchFinds) {
  constexpr size_t kBest = 6;
  for (const char* keys : {kPlannedDense, kPlannedMixture}) {
    const JobFolder folder(keys);
    for (const char* job : {"--parallel.auto 4 --training.global_batch 4 --training.seq_len 256",
                            "--parallel.auto 6 --training.global_batch 2 --training.seq_len 2048"}) {
      const train::Config config = folder.load(job);
      const train::Model model = train::make_model(config);
      const double roomy = train::search_layouts(model, config, planned_machine(1e12), 1).front().estimate.memory;
      for (const double memory : {1e12, 0.9 * roomy, 0.7 * roomy}) {
        const std::vector<double> expected = simulate_all(model, config, planned_machine(memory));
        const auto search = [&] { return train::search_layouts(model, config, planned_machine(memory), kBest); };
        if (expected.empty()) {
          EXPECT_THAT(search, throws("the leanest takes")) << keys << job;
          continue;
        }
        const auto found = search();
        ASSERT_EQ(found.size(), std::min(kBest, expected.size())) << keys << job;
        for (size_t i = 0; i < found.size(); ++i)
          EXPECT_DOUBLE_EQ(found[i].estimate.seconds, expected[i]) << keys << job;
      }
    }
  }
}

TEST(Plan, OffersOnlyLayoutsThatTheTrainerAccepts) {
  for (const char* keys : {kPlannedDense, kPlannedMixture}) {
    const JobFolder folder(keys);
    const train::Config config = folder.load("--parallel.auto 12 --parallel.schedule 1F1B");
    const train::Model model = train::make_model(config);
    train::Degrees most;
    for (const auto& [estimate, flags] : train::search_layouts(model, config, planned_machine(1e12), 1000)) {
      const train::Config planned = folder.load(fmt::to_string(fmt::join(flags, " ")));
      const train::Degrees degrees = train::plan_layout(planned, model).degrees;
      EXPECT_EQ(degrees.ranks(), 12);
      most.cp = std::max(most.cp, degrees.cp);
      most.ep = std::max(most.ep, degrees.ep);
    }
    EXPECT_EQ(most.cp, 4);  // Of 9 tokens.
    EXPECT_EQ(most.ep, model.decoder.experts ? 4 : 1);
  }
}

TEST(Plan, TrafficFollowsTheLinksThatAGroupCrosses) {
  const train::Machine machine{.ranks_per_host = 8, .inside = {0, 1}, .between = {0, 10}};
  const train::Groups groups({.dp_shard = 8, .cp = 2, .tp = 2, .ep = 8});
  EXPECT_DOUBLE_EQ(train::all_to_all_seconds(machine, groups.context, 16), 8);
  // A host has 4 of the 8, so half of the bytes leave it.
  EXPECT_DOUBLE_EQ(train::all_to_all_seconds(machine, groups.expert, 16), 8 * 10);
  // The 4 members of a host share what their ring sends on, and the 2 holders of an expert are on different hosts.
  EXPECT_DOUBLE_EQ(train::ring_seconds(machine, groups.shards, 16), 15 * 10 / 4.0);
  EXPECT_DOUBLE_EQ(train::ring_seconds(machine, groups.expert_shards, 16), 8 * 10);
}

}  // namespace
}  // namespace braid::test
