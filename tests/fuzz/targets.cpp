#include "tests/fuzz/targets.h"

#include <braid/error.h>

#include "data/table_reader.h"

namespace braid::fuzz {

bool Target::takes(std::string_view input) const {
  try {
    parse(input);
    return true;
  } catch (const UsageError&) {
    return false;
  }
}

// docs/building.md says what each reads.
std::span<const Target> targets() {
  static const std::vector<Target> all = [] {
    std::vector<Target> table = {{"weights", parse_weights, weights_seeds},
                                 {"tokens", parse_token_files, token_file_seeds},
                                 {"records", parse_corpus, record_seeds},
                                 {"tables", parse_corpus, table_seeds},
                                 {"data_set", parse_data_set, data_set_seeds},
                                 {"tokenizer", parse_tokenizer, tokenizer_seeds},
                                 {"template", parse_template, template_seeds},
                                 {"chat", parse_chat, chat_seeds},
                                 {"schedule", parse_schedule, schedule_seeds},
                                 {"model", parse_model, model_seeds},
                                 {"hub", parse_hub, hub_seeds},
                                 {"environment", parse_environment, environment_seeds},
                                 {"messages", parse_messages, message_seeds},
                                 {"report", parse_run, run_seeds},
                                 {"job", parse_job, job_seeds}};
    if (!data::reads_tables()) std::erase_if(table, [](const Target& target) { return target.name == "tables"; });
    return table;
  }();
  return all;
}

}  // namespace braid::fuzz
