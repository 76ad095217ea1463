#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/base/place.h>
#include <braid/tokenizer/tokenizer.h>
#include <braid/train/torchtitan.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace braid::train {
namespace {

using Fate = TorchtitanKey::Fate;

const TorchtitanKey* torchtitan_key(std::string_view key) {
  const auto keys = torchtitan_keys();
  const auto found = std::ranges::find_if(keys, [key](const TorchtitanKey& row) {
    return row.key.ends_with('.') ? key.starts_with(row.key) : key == row.key;
  });
  return found == keys.end() ? nullptr : &*found;
}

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
  constexpr std::array kShared = {"training.steps",  "training.seq_len",    "training.max_norm",
                                  "training.dtype",  "optimizer.lr",        "optimizer.beta1",
                                  "optimizer.beta2", "optimizer.eps",       "data.path",
                                  "data.tokenizer",  "checkpoint.interval", "optimizer.weight_decay"};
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
      {"parallelism.pipeline_parallel_schedule", "parallel.schedule"},
      {"parallelism.pipeline_parallel_split_points", "parallel.split_points"}};
  if (row->fate == Fate::Renamed) option.key = row->ours;
  if (nearly.contains(row->key)) option.key = nearly.at(row->key);
  if (row->fate == Fate::Renamed || nearly.contains(row->key)) return;
  throw UsageError("--{} is torchtitan's, but the job file is braid's; `braid train --help` lists its keys",
                   option.key);
}

/// Refuses a key that neither program has, with the nearest of either.
void check_known(const Setting& setting) {
  Config config;
  std::vector<std::string> keys;
  for (const Field& field : fields(config)) keys.push_back(field.key);
  if (std::ranges::count(keys, setting.key) > 0) return;
  for (const TorchtitanKey& row : torchtitan_keys()) keys.emplace_back(row.key);
  throw UsageError("{}{}", setting.place, describe_unknown_key(setting.key, keys));
}

class Translator {
 public:
  Translator(std::vector<Setting>& file, std::vector<Setting>& overrides) : file_(file), overrides_(overrides) {
    const auto is_old = [](const Setting& setting) {
      const TorchtitanKey* row = torchtitan_key(setting.key);
      return row != nullptr && row->of_2024;
    };
    of_2024_ = std::ranges::any_of(file, is_old);
    for (Setting& option : overrides) std::ranges::replace(option.key, '-', '_');
    for (std::vector<Setting>* source : {&file, &overrides}) {
      for (Setting& setting : std::exchange(*source, {})) sort(std::move(setting), *source);
    }
  }

  std::vector<std::string> translate() && {
    translate_model();
    translate_layout();
    translate_optimizer();
    translate_the_rest();
    file_.insert(file_.begin(), derived_.begin(), derived_.end());
    if (!without_bearing_.empty()) {
      notices_.push_back(
          fmt::format("these keys of torchtitan's have no bearing here: {}", fmt::join(without_bearing_, ", ")));
    }
    return std::move(notices_);
  }

 private:
  /// Puts a setting that is ours as it stands into `ours`, and keeps any other.
  void sort(Setting setting, std::vector<Setting>& ours) {
    // In a file, two keys have braid's names and another meaning.
    const bool in_file = &ours == &file_;
    if (in_file && setting.key == "training.dtype") return require(setting, "float32");
    const TorchtitanKey* row = torchtitan_key(setting.key);
    if (row != nullptr && row->fate == Fate::Alias) row = torchtitan_key(row->ours);
    if (in_file && setting.key == "checkpoint.interval") {
      theirs_[setting.key] = setting;
    } else if (row == nullptr || row->fate == Fate::Renamed) {
      if (row != nullptr) setting.key = row->ours;
      check_known(setting);
      theirs_[setting.key] = ours.emplace_back(setting);
    } else if (row->fate == Fate::Derived) {
      theirs_[std::string(row->key)] = setting;
    } else if (row->fate == Fate::Only) {
      required_[setting.key] = {setting, row->ours};
    } else {
      without_bearing_.insert(setting.key);
    }
  }

  static void require(const Setting& setting, std::string_view allowed) {
    const std::string value = detail::lowercase(trimmed(setting.text == "[]" ? "" : setting.text));
    if (("," + detail::lowercase(allowed) + ",").find("," + value + ",") != std::string::npos) return;
    throw UsageError(
        "{}torchtitan's {} = {} would change the result, and braid does not have it; {}", setting.place, setting.key,
        setting.text,
        allowed.empty() ? "leave it empty" : fmt::format("set it to {}", allowed.substr(0, allowed.find(','))));
  }

  /// The value of a key of either kind, read as braid reads its own.
  template <typename T>
  T get(const std::string& key, T fallback, Field field = {.range = {-1, 1e9}}) const {
    if (!theirs_.contains(key)) return fallback;
    field.key = theirs_.at(key).key;
    field.target = &fallback;
    apply_setting(theirs_.at(key), {field}, "");
    return fallback;
  }
  int64_t count(const std::string& key, int64_t fallback) const { return get(key, fallback, {.range = {1, 1e9}}); }
  std::string choice(const std::string& key, std::vector<std::string> choices) const {
    return get(key, choices.front(), {.choices = choices});
  }

  bool is_option(const std::string& key) const { return theirs_.contains(key) && theirs_.at(key).place.empty(); }

  /// What follows from an option, the `source`, is an option too: it wins over the file, and a plan keeps it.
  template <typename T>
  void set(std::string key, const T& value, const std::string& source = "") {
    std::vector<Setting>& list = is_option(source) ? overrides_ : derived_;
    list.insert(is_option(source) ? list.begin() : list.end(),
                {std::move(key), fmt::to_string(value), std::nullopt, "", std::filesystem::current_path()});
  }

  void translate_model() {
    for (const auto& [key, entry] : required_) require(entry.first, entry.second);
    const auto assets = get("model.hf_assets_path", get<Config::Path>("model.tokenizer_path", {}));
    auto tokenizer = get<Config::Path>("data.tokenizer", {});
    if (std::error_code absent;
        tokenizer.empty() && (exists(assets / kTokenizerFile, absent) || assets.extension() == ".json")) {
      set("data.tokenizer", (tokenizer = assets).string());
    }
    const auto data = get<std::vector<Config::Path>>("data.path", {});
    const auto holds_tokens = [](const Config::Path& path) {
      return path.extension() == ".npy" || path.extension() == ".bin";
    };
    if (tokenizer.empty() && !assets.empty() && !std::ranges::all_of(data, holds_tokens)) {
      throw UsageError("the job's tokenizer '{}' is not there, or is no tokenizer.json; set --data.tokenizer to one",
                       assets.string());
    }

    const auto weights =
        get("checkpoint.initial_load_path", get("checkpoint.initial_load_in_hf", false) ? assets : Config::Path());
    if (theirs_.contains("model.path")) return;
    if (!weights.empty() && get("checkpoint.enable", false)) return set("model.path", weights.string());
    if (!weights.empty()) {
      notices_.push_back(fmt::format("as in torchtitan, the weights of '{}' are loaded only with checkpoint.enable",
                                     weights.string()));
    }
    const std::map<std::string, std::array<int64_t, 6>> flavours = {
        {"debugmodel", {256, of_2024_ ? 2 : 6, 16, 16, 768, 2048}},
        {"8B", {4096, 32, 32, 8, 14336, 128256}},
        {"70B", {8192, 80, 64, 8, 28672, 128256}},
        {"405B", {16384, 126, 128, 8, 53248, 128256}}};
    auto sizes = flavours.at(choice("model.flavor", {"debugmodel", "8B", "70B", "405B"}));
    if (of_2024_ && !tokenizer.empty()) sizes.back() = Tokenizer(read_tokenizer_files(tokenizer), tokenizer).size();
    for (size_t i = 0; const char* key : {"dim", "layers", "heads", "kv_heads", "ffn", "vocabulary"}) {
      set(fmt::format("model.{}", key), sizes.at(i++));
    }
  }

  void translate_layout() {
    const int64_t pp = count("parallel.pp", 1);
    const int64_t replicate = count("parallel.dp_replicate", 1);
    const int64_t tp = count("parallel.tp", 1);
    const std::string shard_key = "parallelism.data_parallel_shard_degree";
    int64_t shard = count("parallel.dp_shard", get<int64_t>(shard_key, -1));
    const bool takes_the_rest = shard == -1;
    if (takes_the_rest) {
      const auto planned = get<int64_t>("parallel.auto", 0);
      shard =
          std::max<int64_t>((planned > 0 ? planned : detail::Place::from_environment().size) / pp / replicate / tp, 1);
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
    const bool casts = shard > 1 || (!of_2024_ && pp * tp == 1);
    set("training.dtype", casts ? choice("training.mixed_precision_param", {"bfloat16", "float32"}) : "float32");
    translate_pipeline(pp, local);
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
    if (!counts("microbatch_size")) return;
    const int64_t pieces = count("experimental.pipeline_parallel_microbatches", of_2024_ ? pp : local_batch);
    set("training.microbatch", count(key("microbatch_size"), (local_batch + pieces - 1) / pieces),
        key("microbatch_size"));
  }

  void translate_optimizer() {
    const int64_t steps = count("training.steps", 10'000);
    const int64_t total = count("lr_scheduler.total_steps", steps);
    const int64_t warmup = std::min(get<int64_t>("lr_scheduler.warmup_steps", 200, {}), total);
    const double ratio = get("lr_scheduler.decay_ratio", 1.0, {.range = {0, 1}});
    const int64_t falling = std::min<int64_t>(std::llrint(static_cast<double>(total) * ratio), total - warmup);
    set("training.steps", steps);
    set("training.seq_len", 2048);
    set("optimizer.decay_vectors", true);
    // In 2024 the rate rose for one step more, which was also the first of the decay.
    set("optimizer.warmup_steps", of_2024_ ? warmup + 1 : warmup);
    set("optimizer.decay", "linear");
    set("optimizer.decay_steps", std::max<int64_t>(falling, 1));
    if (total != steps) set("optimizer.decay_end", total);
  }

  void translate_the_rest() {
    set("job.output", of_2024_ ? "torchtitan/outputs" : "outputs");
    set("data.shuffle", false);
    set("metrics.tensorboard", false);
    set("parallel.timeout",
        std::max(get("comm.init_timeout_seconds", 300.0), get("comm.train_timeout_seconds", 100.0)));
    const std::string mode = choice("activation_checkpoint.mode", {"selective", "full", "none", "memory_budget"});
    set("training.recompute", mode == "memory_budget" ? "selective" : mode, "activation_checkpoint.mode");
    if (get("profiling.enable_profiling", false)) set("trace.interval", count("profiling.profile_freq", 10));

    set("checkpoint.keep", of_2024_ ? 0 : 10);
    if (get("checkpoint.enable", false)) set("checkpoint.interval", count("checkpoint.interval", 500));
    if (is_option("checkpoint.enable") && !get("checkpoint.enable", false) &&
        std::erase_if(overrides_, [](const Setting& option) { return option.key == "checkpoint.interval"; }) > 0) {
      without_bearing_.insert("checkpoint.interval");
    }
    set("checkpoint.async",
        choice("checkpoint.async_mode", {"disabled", "async", "async_with_pinned_mem"}) != "disabled");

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
  bool of_2024_ = false;
  std::map<std::string, Setting> theirs_;  // The last word on each key.
  std::map<std::string, std::pair<Setting, std::string_view>> required_;
  std::set<std::string> without_bearing_;
  std::vector<Setting> derived_;
  std::vector<std::string> notices_;
  int64_t data_ranks_ = 1;
};

}  // namespace

Translation translate_torchtitan(std::vector<Setting>& file, std::vector<Setting>& overrides) {
  std::ranges::for_each(overrides, respell);
  if (is_torchtitans(file, overrides)) return {true, Translator(file, overrides).translate()};
  std::ranges::for_each(overrides, rename_option);
  return {};
}

}  // namespace braid::train
