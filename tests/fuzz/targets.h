#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace braid::fuzz {

using Seeds = std::vector<std::string>;

/// The parsers of one kind of input.
struct Target {
  std::string_view name;
  /// Does with `input` what braid would do. A refusal must be a UsageError.
  void (*parse)(std::string_view input);
  /// Inputs that `parse` takes.
  Seeds (*seeds)();

  /// Whether `parse` takes `input`. Any exception but a refusal passes through.
  bool takes(std::string_view input) const;
};

/// Every target that this build has.
std::span<const Target> targets();

// weights.cpp
void parse_weights(std::string_view input);
Seeds weights_seeds();

// token_files.cpp
void parse_token_files(std::string_view input);
Seeds token_file_seeds();

// corpus.cpp
void parse_corpus(std::string_view input);
Seeds record_seeds();
Seeds table_seeds();
void parse_data_set(std::string_view input);
Seeds data_set_seeds();

// tokenizer.cpp
void parse_tokenizer(std::string_view input);
Seeds tokenizer_seeds();

// chats.cpp
void parse_template(std::string_view input);
Seeds template_seeds();
void parse_chat(std::string_view input);
Seeds chat_seeds();

// schedule.cpp
void parse_schedule(std::string_view input);
Seeds schedule_seeds();

// model.cpp
void parse_model(std::string_view input);
Seeds model_seeds();

// job.cpp
void parse_job(std::string_view input);
Seeds job_seeds();

// hub.cpp
void parse_hub(std::string_view input);
Seeds hub_seeds();

// cluster.cpp
void parse_environment(std::string_view input);
Seeds environment_seeds();
void parse_messages(std::string_view input);
Seeds message_seeds();

// report.cpp
void parse_run(std::string_view input);
Seeds run_seeds();

}  // namespace braid::fuzz
