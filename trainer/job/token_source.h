#pragma once

#include "config/config.h"
#include "hub/model.h"
#include "job/token_set.h"

namespace braid::train {

/// The role of the files of data.path, with which the names of their token files begin.
inline constexpr const char* kTraining = "training";

/// Whether the inputs have yet to be tokenised.
bool holds_text(const std::vector<data::Input>& inputs);

/// The fields of a record that the job's keys name.
data::JsonFields json_fields(const Config& config);

/// Turns the files of a job into tokens, all of which are those of one tokenizer.
class TokenSource {
 public:
  /// `date` is the `DataRecord::date` of the run that the job resumes, if it has one.
  TokenSource(const Config& config, const Model& model, TokenizerFiles tokenizer, data::Rules rules, std::string date,
              RunCache& cache)
      : config_(config),
        model_(model),
        tokenizer_(std::move(tokenizer)),
        rules_(rules),
        date_(std::move(date)),
        cache_(cache) {}

  TokenSet open(const std::string& role, const std::vector<data::Input>& inputs, bool require_fields) {
    return holds_text(inputs) ? open_text(role, inputs, require_fields) : open_tokens(role, inputs);
  }

  const TokenizerFiles& tokenizer() const { return tokenizer_; }
  /// The day that the chat template was told of. Empty unless the template asks. Through the cache, all ranks have rank
  /// 0's day.
  const std::string& date() const { return date_; }

 private:
  TokenSet open_text(const std::string& role, const std::vector<data::Input>& inputs, bool require_fields);
  TokenSet open_tokens(const std::string& role, const std::vector<data::Input>& inputs);
  void adopt(TokenizerFiles tokenizer);
  Config::Path tokenizer_origin() const;
  Tokenizer make_tokenizer() const;

  const Config& config_;
  const Model& model_;
  TokenizerFiles tokenizer_;
  data::Rules rules_;
  std::string date_;
  RunCache& cache_;
  Config::Path recorded_in_;        // The token file that `tokenizer_` came from, if one did.
  int64_t largest_unlabelled_ = 0;  // In token files that do not say which tokenizer made them.
};

}  // namespace braid::train
