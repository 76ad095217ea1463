#pragma once

#include "config/degrees.h"

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace braid::train {

/// The subfolder of job.output that holds the checkpoints.
inline constexpr const char* kCheckpointsFolder = "checkpoints";

/// A model or a tokenizer that a job names on the Hugging Face hub. Its name is empty if the job gives a path.
struct HubSource {
  std::string name;
  std::string revision;  ///< The branch, tag or commit that the run was first given.
  std::string commit;
  bool from_checkpoint = false;  ///< Whether the checkpoint that the job resumes stands in for it.
  std::filesystem::path folder;  ///< Its snapshot in the Hugging Face cache, or that checkpoint.
};

/// The settings of a job. Their defaults, limits and meanings are in fields.cpp. A choice holds its listed spelling,
/// and a key without a default is zero or empty unless it is `given`.
struct Config {
  using Path = std::filesystem::path;
  using NamedPaths = std::map<std::string, std::vector<Path>>;

  struct {
    Path output, branch_from;
    int64_t seed;
    std::string device;
    int64_t max_restarts;
    bool allow_changes;
  } job{};

  struct {
    Path path, config;
    std::string revision;
    std::string architecture, flavour, rope_scaling;
    int64_t dim, layers, heads, kv_heads, head_dim, ffn, vocabulary, positions, sliding_window;
    double rope_theta, rope_factor, norm_eps, dropout;
    bool tie_embeddings;
    int64_t experts, active_experts, expert_ffn, shared_experts, dense_layers, expert_groups, active_groups;
    int64_t query_rank, kv_rank, rope_dim, value_dim;
    double balance_loss, bias_update_rate;
  } model{};

  struct {
    std::vector<Path> path;
    std::vector<double> weights;
    Path tokenizer;
    Path chat_template;
    std::string text_field, prompt_field, completion_field, packing;
    bool add_bos, document_mask, shuffle;
  } data{};

  struct {
    int64_t rank;
    double alpha, dropout;
    std::vector<std::string> targets;
  } lora{};

  struct {
    std::vector<Path> path;
    NamedPaths sets;
    double fraction;
    int64_t interval, samples;
  } validation{};

  struct {
    int64_t steps, seq_len, global_batch, microbatch;
    double epochs, max_norm, z_loss, spike_factor;
    std::string dtype, recompute;
    bool reproducible, skip_bad_steps;
  } training{};

  struct {
    std::string name;
    double lr, momentum, beta1, beta2, eps, weight_decay;
    bool decay_vectors;
    int64_t warmup_steps, decay_steps, decay_end;
    std::string decay;
    double min_lr_factor;
    bool offload;
  } optimizer{};

  struct Parallel : Degrees {
    bool is_elastic() const { return dp_replicate_is_auto || dp_shard_is_auto; }

    bool dp_replicate_is_auto, dp_shard_is_auto;
    int64_t auto_ranks;
    std::string schedule;
    Path schedule_file;
    int64_t stages_per_rank;
    std::vector<std::string> split_points;
    std::string split_mode, accumulation, reshard_after_forward, backend, interface;
    bool sequence_parallel;
    int64_t threads;
    double timeout;
  } parallel{};

  struct {
    int64_t interval, keep;
    double minutes;
    bool async;
  } checkpoint{};

  struct {
    int64_t steps;
    double tolerance;
  } verify{};

  struct {
    Path checkpoint;
  } evaluate{};
  struct {
    std::string memory;
    Path hardware;
    int64_t count;
  } plan{};
  struct {
    bool tensorboard;
    double peak_tflops;
    int64_t expert_load_interval;
  } metrics{};
  struct {
    std::vector<int64_t> steps;
    int64_t interval;
  } trace{};

  /// The keys that the user set, and the keys that the user set on the command line.
  std::set<std::string> given;
  std::set<std::string> overridden;
  /// The arguments of `load_config`, the job file that it read, and its notices for the user.
  std::vector<std::string> arguments;
  Path job_file;
  std::string job_file_text;
  std::vector<std::string> notices;
  bool from_torchtitan = false;
  /// Whether `braid evaluate` has put validation data in data.path, for a job that has no training data.
  bool data_stands_in = false;

  /// What model.path and data.tokenizer name on the hub, once `with_hub_inputs` has found it.
  struct Hub {
    HubSource model, tokenizer;
  } hub;
  /// Where the model and the tokenizer are on this host.
  Path model_path() const { return hub.model.name.empty() ? model.path : hub.model.folder; }
  Path tokenizer_path() const { return hub.tokenizer.name.empty() ? data.tokenizer : hub.tokenizer.folder; }

  /// What the job's defaults take from its GPUs, once `with_gpus` has asked them. The same on every rank.
  struct Gpus {
    std::vector<std::string> names;  ///< One for each GPU. Empty for a job on the CPU.
    bool have_bfloat16 = false;
    bool use_fallbacks = false;  ///< Whether LibTorch's operators replace any kernel.
    double memory = 0;           ///< The least free memory of any rank, in bytes.
    /// The tokens of the default microbatch, once `fit_microbatch` has chosen them.
    int64_t microbatch_tokens = 0;
  } gpus;
  bool on_gpus() const { return !gpus.names.empty(); }
  bool uses_muon() const { return optimizer.name == "muon"; }

  /// validation.sets, and validation.path under an empty name.
  NamedPaths validation_paths() const {
    NamedPaths all = validation.sets;
    if (!validation.path.empty()) all[""] = validation.path;
    return all;
  }

  /// training.dtype, with `auto` decided for a new run.
  std::string dtype() const {
    return training.dtype != "auto" ? training.dtype : gpus.have_bfloat16 ? "bfloat16" : "float32";
  }

  /// The number of ranks to start. With parallel.auto, the degrees are not known until those ranks have planned.
  int64_t ranks() const { return parallel.auto_ranks > 0 ? parallel.auto_ranks : parallel.ranks(); }
};

/// The values that model.architecture and model.flavour may have. An empty list allows any value.
struct ModelChoices {
  std::vector<std::string> architectures;
  std::vector<std::string> flavours;
};

/// A job file that gives the same settings, with every default written out.
std::string to_toml(Config config);

/// The settings in a text that `to_toml` wrote, less their paths, which may no longer exist. Errors name `origin`.
Config from_toml(std::string_view text, const Config::Path& origin);

/// The settings on which all ranks must agree, as text by key. Paths and what is a matter of each host are left out.
std::map<std::string, std::string> shared_settings(Config config);
/// The settings that a resumed run must keep, as text by key: those that are `OnResume::Compared`.
std::map<std::string, std::string> compared_settings(Config config);
/// The given settings that shape the model or the tokenizer, as text by key: those that are `OnResume::ByContent`,
/// other than model.revision. The text of a path is left out.
std::map<std::string, std::string> content_settings(Config config);

/// Every key with its default and meaning: for `--help`, and as the page docs/keys.md.
std::string describe_keys(const ModelChoices& models);
std::string keys_as_markdown(const ModelChoices& models);

}  // namespace braid::train
