#pragma once

#include "job/job.h"
#include "job/read_config.h"
#include "support/files.h"
#include "support/random.h"
#include "tests/helpers/temp_folder.h"

#include <sstream>

namespace braid::test {

/// A job file and its data. The models have sizes that few rank counts divide.
class JobFolder : public TempFolder {
 public:
  static constexpr const char* kLlama =
      "model = {dim = 20, layers = 6, heads = 4, kv_heads = 2, head_dim = 8, ffn = 35, vocabulary = 97}";
  static constexpr const char* kGpt2 =
      "model = {architecture = 'gpt2', dim = 20, layers = 5, heads = 5, ffn = 35, vocabulary = 97, dropout = 0.2}";

  /// A dense block, and two with DeepSeek-V3's router, a shared expert and both kinds of balancing.
  static constexpr const char* kRouted =
      "model = {architecture = 'deepseek_v3', dim = 24, layers = 3, heads = 4, head_dim = 12, ffn = 35, experts = 6, "
      "expert_ffn = 7, expert_groups = 3, vocabulary = 97, balance_loss = 0.1}";

  /// Prompts with completions, a few of which fill a sample. An option may name this file.
  static constexpr const char* kPairs = "pairs.jsonl";

  explicit JobFolder(const std::string& model = kLlama) {
    std::string text;
    for (uint64_t i = 0; i < 1000; ++i) text += static_cast<char>(' ' + (detail::random_bits(0, i) % 65));
    detail::write_file(*this / "text", text);
    std::string pairs;
    for (uint64_t i = 0; i < 100; ++i) {
      const auto word = [](uint64_t bits) { return fmt::to_string(bits).substr(0, 1 + (bits % 4)); };
      pairs += fmt::format(R"({{"prompt": "{}", "completion": "{}"}})", word(detail::random_bits(1, i)),
                           word(detail::random_bits(2, i))) +
               "\n";
    }
    detail::write_file(*this / kPairs, pairs);
    write_job(model + R"(
                 training = {seq_len = 9, global_batch = 11}
                 data.path = "text"
                 job.output = "run")");
  }

  void write_job(std::string_view toml) const { detail::write_file(*this / "job.toml", toml); }

  /// `options` are separated by spaces.
  train::Config load(const std::string& options = "") const {
    std::vector<std::string> arguments = {*this / "job.toml"};
    std::istringstream words(options);
    for (std::string word; words >> word;) arguments.push_back(word == kPairs ? (*this / word).string() : word);
    return train::load_config(arguments);
  }

  train::Job open(const std::string& options = "") const {
    const train::Config config = load(options);
    const train::RunFolder held(config.job.output);
    train::RunCache cache(held);
    train::Job job = train::Job::open(config, cache);
    cache.commit();
    return job;
  }
};

/// A job that owns its folder, in which its tokens are.
struct TestJob : private JobFolder, train::Job {
  explicit TestJob(const std::string& options, const char* model_keys = kLlama)
      : JobFolder(model_keys), Job(JobFolder::open(options)) {}
};

}  // namespace braid::test
