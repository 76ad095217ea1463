// Job files, braid's and torchtitan's; the options that override them; the planner's hardware file; and a checkpoint's
// record of its data.

#include "job/check.h"
#include "job/data_record.h"
#include "job/mixing.h"
#include "job/read_config.h"
#include "plan/machine.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

#include <iterator>
#include <sstream>

namespace braid::fuzz {
namespace {

constexpr const char* kJobSeed = R"([job]
output = "run"
device = "cpu"
[model]
flavour = "tiny"
layers = 2
[data]
path = ["a/*.md", 'b\xff']
[training]
steps = 500
seq_len = 128
global_batch = 16
[optimizer]
lr = 3e-3
decay = "cosine"
[parallel]
pp = 2
dp_shard = 2
[trace]
steps = [1, 2]
)";

constexpr const char* kRecipeSeed = R"(job = {output = "run", branch_from = "base/checkpoints/step-1"}
model.flavour = "tiny"
data = {path = ["a", "b"], weights = [0.75, 1e-2]}
validation.sets = {code = "c", "web.v2" = ["d", "e"]}
training = {z_loss = 1e-4, skip_bad_steps = true, spike_factor = 4}
optimizer = {name = "muon", momentum = 0.9}
parallel = {pp = 2, dp_replicate = "auto"}
)";

constexpr const char* kDataRecordSeed = R"({"tokens": 90, "fraction": 0.1, "held_out": [{"begin": 81, "end": 90}],
"mix": {"ends": [30, 90], "ids": ["a", "b"], "samples": [3, 6], "order": {"sums": [0, 3, 4], "start": 8, "taken": [2, 6]},
"removed": {"c": {"taken": 1, "samples": 2}}}})";

constexpr const char* kTorchtitanOf2024 = R"(job = {dump_folder = "run", description = "old"}
model = {name = "llama3", flavor = "debugmodel", norm_type = "fused_rmsnorm", tokenizer_path = "gone.model"}
training = {batch_size = 2, seq_len = 8, warmup_steps = 2, steps = 6, data_parallel_degree = -1, fp8_linear = ""}
checkpoint = {enable_checkpoint = false, interval = 5}
)";

constexpr const char* kTorchtitanOf2026 = R"(job.dump_folder = "run"
model = {name = "qwen3", flavor = "debugmodel_moe", hf_assets_path = "gone"}
lr_scheduler = {warmup_steps = 2, decay_ratio = 0.5, decay_type = "cosine", min_lr_factor = 0.1}
training = {local_batch_size = 4, seq_len = 8, steps = 10, dataset = "c4"}
parallelism = {data_parallel_shard_degree = 2, pipeline_parallel_degree = 2, expert_parallel_degree = 2}
activation_checkpoint = {mode = "selective", selective_ac_option = "2"}
compile = {enable = true, components = ["model"]}
)";

constexpr const char* kHardwareSeed = R"(name = "a"
gpus = true
ranks_per_host = 8
memory = "95GiB"
overhead = "3 GB"
memory_gb_per_second = 2000
float32 = {product_tflops = 45, attention_tflops = 25}
bfloat16 = {product_tflops = 600, attention_tflops = 300}
inside = {latency_us = 20, gb_per_second = 300}
between = {latency_us = 15, gb_per_second = 42}
)";

}  // namespace

void parse_job(std::string_view input) {
  Parts parts = split_parts(input);
  std::istringstream options(parts["options"]);
  const std::filesystem::path& folder = write_parts(parts);
  std::vector<std::string> arguments = {folder / "job.toml"};
  // No program's argument has a zero byte.
  if (options.view().find('\0') == std::string_view::npos)
    arguments.insert(arguments.end(), std::istream_iterator<std::string>(options), {});
  train::Config config = train::load_config(arguments);
  train::check_settings(config);
  config.ranks();
  train::check_weights(config);
  if (!config.data.weights.empty()) data::Interleaving::of(config.data.weights).locate(1'000'000'007);
  if (parts.contains("data.json")) {
    const train::MixRecord mix = train::DataRecord::from_json(parts["data.json"]).mix;
    train::describe_weights(mix);
    if (!mix.ids.empty()) mix.order.taken_before(mix.order.start + 1'000'000'007);
  }
  if (parts.contains("hardware.toml")) train::read_hardware(folder / "hardware.toml", config);
  if (!config.plan.memory.empty()) train::parse_bytes("plan.memory", config.plan.memory);
  train::from_toml(train::to_toml(config), "resolved.toml");
  // A path could be any file of this machine.
  if (config.model.path.empty() && config.model.config.empty()) train::check_degrees(config, train::make_model(config));
}

Seeds job_seeds() {
  const std::string small = "job.output = 'run'\ndata.path = 'a'\nmodel = {dim = 16, layers = 2, heads = 2}\n";
  return {
      join_parts({{"job.toml", kRecipeSeed},
                  {"options", "--validation.sets.x f,g --data.weights 1,0"},
                  {"data.json", kDataRecordSeed}}),
      join_parts({{"job.toml", kJobSeed}, {"options", "--training.epochs 1.5 --data.path=a,b --data.shuffle false"}}),
      join_parts({{"job.toml", small},
                  {"options",
                   "--model.architecture mixtral --model.experts 4 --model.rope_scaling yarn "
                   "--model.rope_factor 2 --lora.rank 2"}}),
      join_parts(
          {{"job.toml", small}, {"options", "--parallel.auto 8 --plan.memory 16GB"}, {"hardware.toml", kHardwareSeed}}),
      join_parts({{"job.toml", kTorchtitanOf2024}, {"options", "--data.path a.npy"}}),
      join_parts({{"job.toml", kTorchtitanOf2026}, {"options", "--data.path a.npy --training.max_norm 2"}})};
}

}  // namespace braid::fuzz
