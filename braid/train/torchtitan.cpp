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
}

class Translator {
 public:
  Translator(std::vector<Setting>& file, std::vector<Setting>& overrides) : file_(file) {
    const auto is_old = [](const Setting& setting) {
      const TorchtitanKey* row = torchtitan_key(setting.key);
      return row != nullptr && row->of_2024;
    };
    of_2024_ = std::ranges::any_of(file, is_old);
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

  template <typename T>
  void set(std::string key, const T& value) {
    derived_.push_back({std::move(key), fmt::to_string(value), std::nullopt, "", std::filesystem::current_path()});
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
    int64_t shard = count("parallel.dp_shard", get<int64_t>("parallelism.data_parallel_shard_degree", -1));
    if (shard == -1) {
      const int64_t planned = get<int64_t>("parallel.auto", 0);
      shard =
          std::max<int64_t>((planned > 0 ? planned : detail::Place::from_environment().size) / pp / replicate / tp, 1);
    }
    set("parallel.dp_shard", shard);
    const std::string reshard = choice("parallelism.fsdp_reshard_after_forward", {"default", "always", "never"});
    if (reshard != "default") set("parallel.reshard_after_forward", reshard == "always");

    const int64_t local = count("training.local_batch_size", 8);
    const auto global = get<int64_t>("training.global_batch_size", -1);
    data_ranks_ = replicate * shard;
    set("training.global_batch", global == -1 ? local * data_ranks_ : global);
    // torchtitan casts through FSDP, and of late also by autocast where there is no tp or pp.
    const bool casts = shard > 1 || (!of_2024_ && pp * tp == 1);
    set("training.dtype", casts ? choice("training.mixed_precision_param", {"bfloat16", "float32"}) : "float32");

    auto points = get<std::vector<std::string>>("parallelism.pipeline_parallel_split_points", {});
    std::ranges::replace(points, std::string("output"), std::string("lm_head"));
    if (!points.empty()) set("parallel.split_points", fmt::to_string(fmt::join(points, ",")));
    if (pp == 1) return;
    if (!points.empty() && (std::ssize(points) + 1) % pp == 0)
      set("parallel.stages_per_rank", (std::ssize(points) + 1) / pp);
    if (const auto csv = get<Config::Path>("parallelism.pipeline_parallel_schedule_csv", {}); !csv.empty()) {
      return set("parallel.schedule_file", csv.string());
    }
    set("parallel.schedule", get<std::string>("parallelism.pipeline_parallel_schedule", "1F1B"));
    const int64_t pieces = count("experimental.pipeline_parallel_microbatches", of_2024_ ? pp : local);
    set("training.microbatch", count("parallelism.pipeline_parallel_microbatch_size", (local + pieces - 1) / pieces));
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
    set("training.recompute", mode == "memory_budget" ? "selective" : mode);
    if (get("profiling.enable_profiling", false)) set("trace.interval", count("profiling.profile_freq", 10));

    set("checkpoint.keep", of_2024_ ? 0 : 10);
    if (get("checkpoint.enable", false)) set("checkpoint.interval", count("checkpoint.interval", 500));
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
