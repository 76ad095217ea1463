#include <braid/comm/init.h>

#include "config/fields.h"
#include "job/job.h"
#include "tests/helpers/errors.h"
#include "tests/train/job_folder.h"

#include <random>

namespace braid::train {
namespace {

using test::throws;
using ::testing::ElementsAre;

class Settings : public ::testing::Test {
 protected:
  auto loading(const std::string& options) const {
    return [this, options] { folder.open(options); };
  }

  test::JobFolder folder;
};

TEST_F(Settings, DefaultsAreThoseOfTheContract) {
  const Config config = folder.load();
  EXPECT_EQ(config.job.seed, 0);
  EXPECT_TRUE(config.data.shuffle);
  EXPECT_EQ(std::tuple(config.training.max_norm, config.dtype(), config.training.recompute),
            std::tuple(1.0, "float32", "none"));
  const auto& adam = config.optimizer;
  EXPECT_EQ(std::tie(adam.beta1, adam.beta2, adam.eps, adam.weight_decay), std::tuple(0.9, 0.95, 1e-8, 0.1));
  EXPECT_EQ(config.parallel.schedule, "1F1B");
  EXPECT_EQ(config.ranks(), 1);
}

TEST_F(Settings, TheCommandLineBeatsTheFileInAnySpelling) {
  const Config config = folder.load(
      "--training.seq_len 1e2 --optimizer.lr=1 --parallel.schedule gpipe --data.shuffle False "
      "--parallel.split_points layers.2,layers.4");
  EXPECT_EQ(config.training.seq_len, 100);
  EXPECT_EQ(config.training.global_batch, 11);
  EXPECT_EQ(config.optimizer.lr, 1);
  EXPECT_EQ(config.parallel.schedule, "GPipe");
  EXPECT_FALSE(config.data.shuffle);
  EXPECT_THAT(config.parallel.split_points, ElementsAre("layers.2", "layers.4"));
}

TEST_F(Settings, APathIsRelativeToWhereItWasWritten) {
  const Config config = folder.load("--job.output out");
  EXPECT_THAT(config.data.path, ElementsAre(canonical(folder / "text")));
  EXPECT_EQ(config.job.output, std::filesystem::current_path() / "out");
}

TEST_F(Settings, AModelOrScheduleOnTheCommandLineReplacesTheFilesOwn) {
  folder.write_job("model.dim = 8\nparallel.schedule_file = 'a.csv'");
  const Config config = folder.load("--model.flavour debug --parallel.schedule GPipe");
  EXPECT_EQ(config.model.dim, 0);
  EXPECT_TRUE(config.parallel.schedule_file.empty());
}

TEST_F(Settings, MistakesAreNamedWithTheNearestChoice) {
  EXPECT_THAT(loading("--training.stepz 3"), throws("training.stepz", "'training.steps'"));
  EXPECT_THAT(loading("--max_length 3"), throws("'training.seq_len'"));
  EXPECT_THAT(loading("--training.lr 3"), throws("'optimizer.lr'"));
  EXPECT_THAT(loading("--optimizer.decay cosin"), throws("optimizer.decay", "'cosine'"));
  EXPECT_THAT(loading("--training.steps 2.5"), throws("training.steps", "whole number", "2.5"));
  EXPECT_THAT(loading("--parallel.pp 0"), throws("parallel.pp", "at least 1"));
  EXPECT_THAT(loading("--optimizer.lr nan"), throws("optimizer.lr", "finite"));
  EXPECT_THAT(loading("--parallel.split_points"), throws("needs a value"));
  EXPECT_THAT(loading("second.toml"), throws("one job file"));
  folder.write_job("[training]\nsteps = 'many'");
  EXPECT_THAT(loading(""), throws("job.toml:2", "training.steps", "many"));
  folder.write_job("\n\n[training");
  EXPECT_THAT(loading(""), throws("job.toml:3", "TOML"));
}

TEST_F(Settings, ImpossibleLayoutsAreRefused) {
  EXPECT_THAT(loading("--parallel.pp 10"), throws("only 9 layers", "lower it to 9"));
  EXPECT_THAT(loading("--parallel.pp 5 --parallel.schedule DualPipeV"), throws("10 stages", "lower it to 4"));
  EXPECT_THAT(loading("--parallel.pp 2 --parallel.split_points layer.3"), throws("'layers.3'"));
  EXPECT_THAT(loading("--parallel.pp 2 --parallel.split_points layers.2,layers.4"), throws("3 stages", "'layers.3'"));
  EXPECT_THAT(loading("--parallel.stages_per_rank 2"), throws("1F1B", "Interleaved1F1B"));
  EXPECT_THAT(loading("--model.kv_heads 3"), throws("heads (4)", "kv_heads (3)"));
  EXPECT_THAT(loading("--model.path somewhere --model.dim 8"), throws("model.dim", "model.path"));
  EXPECT_THAT(loading("--model.sliding_window 9"), throws("model.sliding_window is for mistral, ministral"));
  EXPECT_THAT(loading("--model.flavour gpt2-tiny --training.seq_len 300"), throws("256 positions"));
  EXPECT_THAT(loading("--validation.interval 5"), throws("validation.path or validation.fraction"));
  EXPECT_THAT(loading("--training.seq_len 1000"), throws("data.path", "1000 tokens"));
}

TEST_F(Settings, AScheduleFileMustFitTheJob) {
  detail::write_file(folder / "s.csv", "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n");
  const std::string file = "--parallel.schedule_file " + (folder / "s.csv").string();
  EXPECT_EQ(folder.open(file + " --parallel.pp 2").layout.microbatch, 6);
  EXPECT_THAT(loading(file), throws("s.csv", "2 ranks", "set it to 2"));
  EXPECT_THAT(loading(file + " --parallel.pp 2 --training.microbatch 2"), throws("2 microbatches", "set it to 6"));
  EXPECT_THAT(loading(file + " --parallel.pp 2 --training.global_batch 1"), throws("global_batch to 2"));
  EXPECT_THAT(loading(file + " --parallel.pp 2 --parallel.stages_per_rank 2"), throws("stages_per_rank"));
}

TEST_F(Settings, WhatNeedsAGpuIsRefusedWithoutOne) {
  if (cuda_available()) GTEST_SKIP() << "there is a GPU";
  for (const std::string option : {"job.device=cuda", "parallel.backend=nccl"}) {
    EXPECT_THAT(loading("--" + option), throws(option.substr(0, option.find('=')), "needs a GPU"));
  }
}

TEST_F(Settings, TheParameterCountIsThatOfTheLayers) {
  for (const char* options : {"", "--model.tie_embeddings true", "--model.flavour debug", "--model.flavour small",
                              "--model.flavour gpt2-tiny"}) {
    const Model model = make_model(folder.load(options));
    int64_t count = 0;
    for (const Parameter& parameter : parameters(model.layers())) count += parameter.tensor().numel();
    EXPECT_EQ(model.parameter_count, count) << options;
  }
}

/// Gives a field a random value that is valid.
struct RandomValue {
  const Field& field;
  std::mt19937_64& random;

  std::string word() const { return std::array{"a", "b c", "d\"e", "f\\g", "é#", "h'='"}.at(random() % 6); }
  double number() const {
    return std::uniform_real_distribution(field.range.least, std::min(field.range.most, 1e18))(random);
  }

  void operator()(bool* target) const { *target = random() % 2 == 0; }
  void operator()(int64_t* target) const { *target = static_cast<int64_t>(number()); }
  void operator()(double* target) const { *target = number(); }
  void operator()(std::string* target) const {
    *target = field.choices.empty() ? "any \"text\"" : field.choices[random() % field.choices.size()];
  }
  void operator()(Config::Path* target) const { *target = "/absent/" + word() + "," + word(); }
  void operator()(std::vector<std::string>* target) const { target->assign(random() % 3, word()); }
  void operator()(std::vector<int64_t>* target) const { target->assign(random() % 3, static_cast<int64_t>(number())); }
  void operator()(std::vector<Config::Path>* target) const { target->assign(random() % 3, "/absent/," + word()); }
  void operator()(std::vector<double>* target) const { target->assign(random() % 3, number()); }
  void operator()(Config::NamedPaths* target) const {
    for (const char* name : {"a", "b.c", "2-d"}) (*target)[name].assign(1 + (random() % 2), "/absent/," + word());
  }
};

TEST_F(Settings, PrintedSettingsReadBackTheSame) {
  std::mt19937_64 random(4);
  for (int trial = 0; trial < 100; ++trial) {
    folder.write_job("");
    Config config = folder.load();
    const std::vector<Field> written = fields(config, model_choices());
    for (const Field& field : written) {
      if (random() % 2 == 0 || (field.key == "training.epochs" && config.given.contains("training.steps"))) continue;
      std::visit(RandomValue{field, random}, field.target);
      config.given.insert(field.key);
    }
    folder.write_job(to_toml(config));
    Config again = folder.load();
    const std::vector<Field> read = fields(again);
    for (size_t i = 0; i < read.size(); ++i) {
      const auto same = [&]<typename T>(T* value) { return *value == *std::get<T*>(read[i].target); };
      ASSERT_TRUE(std::visit(same, written[i].target)) << read[i].key << " in\n" << to_toml(config);
    }
  }
}

TEST_F(Settings, ADamagedJobFileIsReadOrRefusedByName) {
  std::mt19937 random(5);
  const std::string whole = to_toml(folder.load());
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string text = whole;
    text[random() % text.size()] = static_cast<char>(random());
    folder.write_job(text);
    try {
      folder.load();
    } catch (const UsageError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("job.toml:"));
      ++refused;
    }
  }
  EXPECT_GT(refused, 250);
}

}  // namespace
}  // namespace braid::train
