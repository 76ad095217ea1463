#include "job/torchtitan.h"

#include <braid/error.h>

#include "config/torchtitan_models.h"
#include "config/torchtitan_settings.h"
#include "data/inputs.h"
#include "hub/locate.h"
#include "hub/model.h"
#include "support/place.h"
#include "tokenizer/tokenizer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace braid::train {
namespace {

using Fate = TorchtitanKey::Fate;

/// Its command line takes dashes for underscores, and a flag without a value, or with "no-" before it.
void respell(Setting& option) {
  std::string key = option.key;
  std::ranges::replace(key, '-', '_');
  const size_t no = option.has_value ? std::string::npos : key.find(".no_");
  if (no != std::string::npos) key.erase(no + 1, 3);
  if (torchtitan_key(key) == nullptr) return;
  option.key = key;
  if (!std::exchange(option.has_value, true)) option.text = no == std::string::npos ? "true" : "false";
}

bool is_torchtitans(const std::vector<Setting>& file, const std::vector<Setting>& overrides) {
  constexpr std::array kShared = {"training.steps", "training.seq_len", "training.max_norm",   "training.dtype",
                                  "optimizer.lr",   "optimizer.beta1",  "optimizer.beta2",     "optimizer.eps",
                                  "data.path",      "data.tokenizer",   "checkpoint.interval", "optimizer.weight_decay",
                                  "optimizer.name"};
  const auto is_theirs = [](const Setting& setting) { return torchtitan_key(setting.key) != nullptr; };
  const auto theirs = std::ranges::count_if(file, is_theirs);
  const auto ours = std::ranges::count_if(file, [&](const Setting& setting) {
    return !is_theirs(setting) && std::ranges::count(kShared, setting.key) == 0;
  });
  return theirs > ours || (ours == 0 && std::ranges::any_of(overrides, is_theirs));
}

void rename_option(Setting& option) {
  const TorchtitanKey* row = torchtitan_key(option.key);
  if (row != nullptr && row->fate == Fate::Alias) row = torchtitan_key(row->ours);
  if (row == nullptr) return;
  const std::map<std::string_view, std::string_view> nearly = {
      {"parallelism.data_parallel_shard_degree", "parallel.dp_shard"},
      {"parallelism.expert_parallel_degree", "parallel.ep"},
      {"parallelism.pipeline_parallel_schedule", "parallel.schedule"},
      {"parallelism.pipeline_parallel_split_points", "parallel.split_points"}};
  if (row->fate == Fate::Renamed) option.key = row->ours;
  if (nearly.contains(row->key)) option.key = nearly.at(row->key);
  if (row->fate == Fate::Renamed || nearly.contains(row->key)) return;
  throw UsageError("--{} is torchtitan's, but the job file is braid's; `braid train --help` lists its keys",
                   option.key);
}

/// Whether the paths lead to token files. A path that leads nowhere is judged by its name, and refused later.
bool are_token_files(const std::vector<Config::Path>& paths) {
  const auto named_so = [](const Config::Path& path) {
    return path.extension() == ".npy" || path.extension() == ".bin";
  };
  if (std::ranges::all_of(paths, named_so)) return true;
  try {
    return data::find_inputs(paths).inputs.front().kind == data::Input::Kind::Tokens;
  } catch (const UsageError&) {
    return false;
  }
}

/// Derives braid's keys from torchtitan's, and from the defaults of the file's version.
class Translator : private TorchtitanSettings {
 public:
  Translator(std::vector<Setting>& file, std::vector<Setting>& overrides)
      : TorchtitanSettings(file, overrides), file_(file), overrides_(overrides), notices_(notices()) {}

  std::vector<std::string> translate() && {
    translate_model();
    translate_layout();
    translate_optimizer();
    translate_checkpoints();
    translate_the_rest();
    file_.insert(file_.begin(), derived_.begin(), derived_.end());
    return std::move(notices_);
  }

 private:
  bool of_2024() const { return version() == TorchtitanVersion::May2024; }
  bool before_02() const { return version() < TorchtitanVersion::V02; }

  /// What follows from an option, the `source`, is an option too: it wins over the file, and a plan keeps it.
  template <typename T>
  void set(std::string key, const T& value, const std::string& source = "") {
    std::vector<Setting>& list = is_option(source) ? overrides_ : derived_;
    list.insert(is_option(source) ? list.begin() : list.end(),
                {std::move(key), fmt::to_string(value), std::nullopt, "", std::filesystem::current_path()});
  }

  void translate_model() {
    const auto assets = get("model.hf_assets_path", get<Config::Path>("model.tokenizer_path", {}));
    auto weights =
        get("checkpoint.initial_load_path", get("checkpoint.initial_load_in_hf", false) ? assets : Config::Path());
    if (has("model.path")) {
      weights = get<Config::Path>("model.path", {});
    } else if (!weights.empty() && get("checkpoint.enable", false)) {
      set("model.path", weights.string());
    } else if (!weights.empty()) {
      notices_.push_back(fmt::format("as in torchtitan, the weights of '{}' are loaded only with checkpoint.enable",
                                     std::exchange(weights, {}).string()));
    }
    const Config::Path tokenizer = translate_tokenizer(assets, weights);
    const std::string name = choice("model.name", torchtitan_model_names());
    if (weights.empty()) return translate_flavor(name, tokenizer);

    // The folder has the model, and the flavour says only how torchtitan trains it.
    const std::vector<TorchtitanFlavor> flavors = torchtitan_flavors(name, version(), 0);
    const auto flavor = std::ranges::find(flavors, get<std::string>("model.flavor", ""), &TorchtitanFlavor::name);
    if (flavor == flavors.end() || has("model.path")) return;
    for (const auto& [key, value] : flavor->settings) {
      if (key == "balance_loss" || key == "bias_update_rate") set("model." + key, value);
    }
    if (flavor->masks_documents) set("data.document_mask", true);
    lacks_experts_ = !flavor->has_experts;
  }

  void translate_flavor(const std::string& model, const Config::Path& tokenizer) {
    const std::vector<TorchtitanFlavor> flavors = torchtitan_flavors(model, version(), count("training.seq_len", 2048));
    std::vector<std::string> names;
    for (const TorchtitanFlavor& flavor : flavors) names.push_back(flavor.name);
    const TorchtitanFlavor& flavor =
        *std::ranges::find(flavors, choice("model.flavor", names), &TorchtitanFlavor::name);
    const std::pair<std::string, std::string> named_flavour = {"flavour", get<std::string>("model.flavour", "")};
    const bool names_its_family = std::ranges::count(flavor.settings, named_flavour) > 0;
    const bool is_other_model =
        (has("model.flavour") && !names_its_family) || has("model.config") || has("model.architecture");
    if (flavor.has_foreign_router && !names_its_family && !is_other_model) {
      throw UsageError(
          "torchtitan's model.flavor = {} of {} routes by a softmax with a bias, and braid has only DeepSeek-V3's own "
          "router, a sigmoid; add --model.flavour deepseek-v3 to train the same sizes with that router",
          flavor.name, model);
    }

    // The option model.flavour would displace sizes that are not options too.
    for (const auto& [key, size] : flavor.sizes) set("model." + key, size, names_its_family ? "model.flavour" : "");
    if (before_02() && !tokenizer.empty() && model.starts_with("llama"))
      set("model.vocabulary", Tokenizer(read_tokenizer_files(locate_tokenizer(tokenizer)), tokenizer).size());
    if (flavor.masks_documents) set("data.document_mask", true);
    if (is_other_model) return;
    for (const auto& [key, value] : flavor.settings) set("model." + key, value);
    lacks_experts_ = !flavor.has_experts;
  }

  /// Returns the value of data.tokenizer.
  Config::Path translate_tokenizer(const Config::Path& assets, const Config::Path& weights) {
    auto tokenizer = get<Config::Path>("data.tokenizer", {});
    if (std::error_code absent;
        tokenizer.empty() && (exists(assets / kTokenizerFile, absent) || assets.extension() == ".json")) {
      set("data.tokenizer", (tokenizer = assets).string());
    }
    if (are_token_files(get<std::vector<Config::Path>>("data.path", {}))) return tokenizer;
    if (tokenizer.empty() && !assets.empty()) {
      throw UsageError("the job's tokenizer '{}' is not there, or is no tokenizer.json; set --data.tokenizer to one",
                       assets.string());
    }

    // Every version begins each document with the BOS token, if the tokenizer has one.
    TokenizerFiles files;
    if (!tokenizer.empty()) {
      files = read_tokenizer_files(locate_tokenizer(tokenizer));
    } else if (is_on_hub(weights)) {
      const Config::Path folder =
          download::fetch({weights, download::Need::Tokenizer, get<std::string>("model.revision", "")});
      if (has_tokenizer(folder)) files = read_tokenizer_files(folder);
    } else if (!weights.empty()) {
      files = open_model(weights).tokenizer;
    }
    if (!files.empty() && Tokenizer(files, tokenizer.empty() ? weights : tokenizer).begin_of_text()) {
      set("data.add_bos", true);
    }
    return tokenizer;
  }

  void translate_layout() {
    const int64_t pp = count("parallel.pp", 1);
    const int64_t replicate = count("parallel.dp_replicate", 1);
    const int64_t tp = count("parallel.tp", 1);
    const int64_t cp = count("parallel.cp", 1);
    const std::string shard_key = "parallelism.data_parallel_shard_degree";
    int64_t shard = count("parallel.dp_shard", get<int64_t>(shard_key, -1));
    const bool takes_the_rest = shard == -1;
    if (takes_the_rest) {
      const auto planned = get<int64_t>("parallel.auto", 0);
      shard = std::max<int64_t>(
          (planned > 0 ? planned : detail::Place::from_environment().size) / pp / replicate / cp / tp, 1);
    }
    set("parallel.dp_shard", shard, takes_the_rest ? "" : shard_key);
    const std::string reshard_key = "parallelism.fsdp_reshard_after_forward";
    const std::string reshard = choice(reshard_key, {"default", "always", "never"});
    if (reshard != "default") set("parallel.reshard_after_forward", reshard == "always", reshard_key);

    const int64_t local = count("training.local_batch_size", 8);
    const auto global = get<int64_t>("training.global_batch_size", -1);
    data_ranks_ = replicate * shard;
    set("training.global_batch", global == -1 ? local * data_ranks_ : global);
    // torchtitan casts through FSDP, and of late also by autocast where there is no tp or pp.
    const bool casts = shard * cp > 1 || (!of_2024() && pp * tp == 1);
    set("training.dtype", casts ? choice("training.mixed_precision_param", {"bfloat16", "float32"}) : "float32");
    translate_pipeline(pp, local);
    translate_experts(tp);
  }

  void translate_experts(int64_t tp) {
    const std::string key = "parallelism.expert_parallel_degree";
    const std::string tensor_key = "parallelism.expert_tensor_parallel_degree";
    const std::string balance_key = "debug.moe_force_load_balance";
    int64_t ep = count(key, 1);
    const int64_t etp = count(tensor_key, 1);
    const bool forces_balance = get(balance_key, false);
    if (lacks_experts_) {
      for (const auto& [name, is_on] : {std::pair(key, ep > 1), {tensor_key, etp > 1}, {balance_key, forces_balance}}) {
        if (is_on)
          notices_.push_back(fmt::format("as in torchtitan, {} has no effect on a model without experts", name));
      }
      return;
    }
    if (forces_balance) {
      throw UsageError("torchtitan's {} would change the result, and braid does not have it; set it to false",
                       balance_key);
    }
    if (has("parallel.ep")) return;  // It replaces both degrees, as when a plan has chosen another tp.
    if (etp != 1 && etp != tp) {
      throw UsageError("{} = {} must be 1 or tensor_parallel_degree, which is {}; set it to {}", tensor_key, etp, tp,
                       tp);
    }
    // With etp = 1, torchtitan's tensor-parallel ranks hold different experts, and ep counts them. braid's cut each
    // one.
    if (ep > 1 && etp < tp) {
      if (ep % tp != 0) {
        throw UsageError("with {} = 1, {} = {} must be a multiple of tensor_parallel_degree = {}; set the first to {}",
                         tensor_key, key, ep, tp, tp);
      }
      notices_.push_back(fmt::format(
          "tensor parallelism always cuts the experts here, so {} = {} with {} = 1 becomes parallel.ep = {}, which "
          "leaves each rank the same share of them",
          key, ep, tensor_key, ep / tp));
      ep /= tp;
    }
    if (has(key)) set("parallel.ep", ep, key);
  }

  void translate_pipeline(int64_t pp, int64_t local_batch) {
    const auto key = [](std::string_view name) { return fmt::format("parallelism.pipeline_parallel_{}", name); };
    auto points = get<std::vector<std::string>>(key("split_points"), {});
    std::ranges::replace(points, std::string("output"), std::string("lm_head"));
    if (!points.empty()) set("parallel.split_points", fmt::to_string(fmt::join(points, ",")), key("split_points"));
    if (pp > 1 && !points.empty() && (std::ssize(points) + 1) % pp == 0) {
      set("parallel.stages_per_rank", (std::ssize(points) + 1) / pp);
    }
    // A file has these whether or not it has a pipeline.
    const auto counts = [&](std::string_view name) { return pp > 1 || is_option(key(name)); };
    if (const auto csv = get<Config::Path>(key("schedule_csv"), {}); !csv.empty() && counts("schedule_csv")) {
      return set("parallel.schedule_file", csv.string(), key("schedule_csv"));
    }
    if (counts("schedule")) set("parallel.schedule", get<std::string>(key("schedule"), "1F1B"), key("schedule"));
    if (!counts("microbatch_size")) {
      // Without a pipeline, the local batch runs in one pass. A planned layout has other data ranks than the file's.
      if (!has("parallel.auto")) set("training.microbatch", local_batch);
      return;
    }
    const int64_t pieces = count("experimental.pipeline_parallel_microbatches", of_2024() ? pp : local_batch);
    set("training.microbatch", count(key("microbatch_size"), (local_batch + pieces - 1) / pieces),
        key("microbatch_size"));
  }

  void translate_optimizer() {
    const int64_t steps = count("training.steps", 10'000);
    const int64_t total = count("lr_scheduler.total_steps", steps);
    const auto asked = get<int64_t>("lr_scheduler.warmup_steps", 200, {.range = {0, 1e9}});
    // In 2024 the rate rose for one step more, which was also the first of the decay, and a short run did not hurry it.
    const int64_t warmup = of_2024() ? asked + 1 : std::min(asked, total);
    const double ratio = get("lr_scheduler.decay_ratio", 1.0, {.range = {0, 1}});
    const int64_t falling = std::min<int64_t>(std::llrint(static_cast<double>(total) * ratio), total - asked);
    // A decay of one step leaves the rate as it is.
    const int64_t end = asked < total ? total : warmup + 1;
    set("training.steps", steps);
    set("training.seq_len", 2048);
    set("optimizer.decay_vectors", true);
    set("optimizer.warmup_steps", warmup);
    set("optimizer.decay", "linear");
    set("optimizer.decay_steps", std::max<int64_t>(falling, 1));
    if (end != steps) set("optimizer.decay_end", end);
  }

  void translate_checkpoints() {
    set("checkpoint.keep", of_2024() ? 0 : 10);
    set("checkpoint.async",
        choice("checkpoint.async_mode", {"disabled", "async", "async_with_pinned_mem"}) != "disabled");
    const auto interval = get<int64_t>("checkpoint.interval", 500, {.range = {0, 1e9}});
    if (get("checkpoint.enable", false)) return set("checkpoint.interval", interval);

    // The option is braid's own, and needs no switch. Only 0 also holds against the switch on the command line.
    if (is_option("checkpoint.interval") && (interval == 0 || !is_option("checkpoint.enable"))) return;
    std::erase_if(overrides_, [](const Setting& option) { return option.key == "checkpoint.interval"; });
    if (!has("checkpoint.enable") && !has("checkpoint.interval")) return;
    notices_.emplace_back(
        "torchtitan's checkpoints are off, so braid saves as it does when checkpoint.interval is unset; to save "
        "nothing, pass --checkpoint.interval 0");
  }

  void translate_the_rest() {
    set("job.output", before_02() ? "torchtitan/outputs" : "outputs");
    set("data.shuffle", false);
    set("metrics.tensorboard", false);
    set("parallel.timeout",
        std::max(get("comm.init_timeout_seconds", 300.0), get("comm.train_timeout_seconds", 100.0)));
    std::string mode = choice("activation_checkpoint.mode", {"selective", "full", "none", "memory_budget"});
    if (mode == "memory_budget") {
      notices_.emplace_back("activation_checkpoint.mode = memory_budget is dropped, and selective takes its place");
      mode = "selective";
    }
    set("training.recompute", mode, "activation_checkpoint.mode");
    if (get("profiling.enable_profiling", false)) set("trace.interval", count("profiling.profile_freq", 10));

    if (!get("validation.enable", false)) return;
    if (const auto path = get<Config::Path>("validation.dataset_path", {}); !path.empty())
      set("validation.path", path.string());
    set("validation.interval", count("validation.freq", 10));
    const auto batches = get<int64_t>("validation.steps", -1);
    set("validation.samples",
        batches == -1 ? 1'000'000'000 : batches * count("validation.local_batch_size", 8) * data_ranks_);
    if (count("validation.seq_len", 2048) != count("training.seq_len", 2048)) {
      notices_.emplace_back("validation takes samples of training.seq_len, and not of torchtitan's validation.seq_len");
    }
  }

  std::vector<Setting>& file_;
  std::vector<Setting>& overrides_;
  std::vector<Setting> derived_;
  std::vector<std::string> notices_;
  int64_t data_ranks_ = 1;
  bool lacks_experts_ = false;  // Whether the model is known to be one of torchtitan's dense flavours.
};

}  // namespace

Translation translate_torchtitan(std::vector<Setting>& file, std::vector<Setting>& overrides) {
  std::ranges::for_each(overrides, respell);
  if (is_torchtitans(file, overrides)) return {true, Translator(file, overrides).translate()};
  std::ranges::for_each(overrides, rename_option);
  return {};
}

}  // namespace braid::train
