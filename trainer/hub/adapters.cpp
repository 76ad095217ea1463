#include "hub/adapters.h"

#include <braid/checkpoint/checkpoint.h>

#include "support/choices.h"
#include "support/json.h"

#include <ATen/ceil_div.h>

#include <algorithm>

namespace braid::train {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BaseRecord, checksum, seed, folder, folder_from_run, name, commit)

namespace {

constexpr const char* kAdaptersAnnotation = "trainer.lora";
constexpr const char* kHead = "lm_head";
/// PEFT's word for the default targets.
constexpr const char* kAllLinear = "all-linear";

std::string without_last_part(const std::string& name) { return name.substr(0, name.rfind('.')); }
std::string last_part_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::vector<Projection> projections_of(const Model& model) {
  const DecoderConfig& decoder = model.decoder;
  const Family::Names& names = decoder.family.names;
  std::vector<Projection> all;
  const auto add = [&](const std::string& layer, std::string name, int64_t in, int64_t out, bool is_rowwise) {
    std::string hub_name = without_last_part(model.hub_tensor(name + ".weight").name);
    std::string holder = !all.empty() && all.back().hub_name == hub_name ? all.back().holder_of_a : name;
    all.push_back({std::move(name), std::move(hub_name), layer, in, out, is_rowwise, std::move(holder)});
  };
  const int64_t queries = decoder.heads * decoder.head_dim;
  const int64_t keys = decoder.kv_heads * decoder.head_dim;
  for (int64_t i = 0; i < decoder.layers; ++i) {
    const std::string block = fmt::format("{}.{}", names.blocks, i);
    const auto in_attention = [&](std::string_view name) {
      return fmt::format("{}.{}.{}", block, names.attention, name);
    };
    add(block, in_attention("q_proj"), decoder.dim, queries, false);
    add(block, in_attention("k_proj"), decoder.dim, keys, false);
    add(block, in_attention("v_proj"), decoder.dim, keys, false);
    add(block, in_attention(names.attention_output), queries, decoder.dim, true);
    const std::string mlp = block + ".mlp";
    if (decoder.family.has_gated_mlp()) add(mlp, mlp + ".gate_proj", decoder.dim, decoder.ffn_dim, false);
    add(mlp, fmt::format("{}.{}", mlp, names.mlp_up), decoder.dim, decoder.ffn_dim, false);
    add(mlp, fmt::format("{}.{}", mlp, names.mlp_down), decoder.ffn_dim, decoder.dim, true);
  }
  add(kHead, kHead, decoder.dim, decoder.vocab_size, false);
  return all;
}

void add_once(std::vector<std::string>& names, std::string name) {
  if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
}

}  // namespace

double lora_alpha(const LoraKeys& keys) { return keys.alpha > 0 ? keys.alpha : 2 * static_cast<double>(keys.rank); }

Adapters::Adapters(const Model& model, const LoraKeys& keys) : options_{.rank = keys.rank, .dropout = keys.dropout} {
  if (keys.rank == 0) return;
  options_.alpha = lora_alpha(keys);
  const std::vector<Projection> all = projections_of(model);
  std::vector<std::string> choices;
  for (const Projection& projection : all) add_once(choices, last_part_of(projection.hub_name));

  for (const std::string& target : keys.targets.empty() ? std::vector<std::string>{kAllLinear} : keys.targets) {
    if (target == kAllLinear) {
      for (auto choice = choices.begin(); *choice != kHead; ++choice) add_once(targets_, *choice);
    } else if (std::ranges::any_of(all, [&](const Projection& one) { return is_lora_target(one.hub_name, target); })) {
      add_once(targets_, target);
    } else {
      throw UsageError("lora.targets has '{}', which is no projection of this {}; {}", target,
                       model.decoder.family.name, detail::suggest(target, choices));
    }
  }
  for (const Projection& projection : all) {
    if (std::ranges::none_of(targets_, std::bind_front(is_lora_target, projection.hub_name))) continue;
    if (projection.name == kHead && model.decoder.tied_head) {
      throw UsageError(
          "lora.targets has lm_head, but this model's head is tied to its embedding, which merging the adapter would "
          "change too; remove lm_head");
    }
    projections_.push_back(projection);
    const std::string module = last_part_of(projection.hub_name);
    if (module != last_part_of(projection.name)) add_once(options_.fused[module], last_part_of(projection.name));
    if (projection.holds_a())
      options_.targets.push_back(projection.name.substr(0, projection.name.rfind('.') + 1) + module);
  }
}

double Adapters::parameter_count(const Projection& projection, int64_t tp) const {
  const int64_t in = projection.is_rowwise ? at::ceil_div(projection.in, tp) : projection.in;
  const int64_t out = projection.is_rowwise ? projection.out : at::ceil_div(projection.out, tp);
  return static_cast<double>(options_.rank * (out + (projection.holds_a() ? in : 0)));
}

double Adapters::parameter_count() const {
  double count = 0;
  for (const Projection& projection : projections_) count += parameter_count(projection, 1);
  return count;
}

Layers with_adapters(Layers layers, const Model& model, const Config& config) {
  if (config.lora.rank == 0) return layers;
  LoraOptions options = Adapters(model, config.lora).options();
  options.seed = config.job.seed;
  add_lora(layers, options);
  return layers;
}

void describe_adapters(Model& model, const Config& config) {
  const char* const key = config.lora.alpha > 0          ? "lora.alpha"
                          : !config.lora.targets.empty() ? "lora.targets"
                          : config.lora.dropout > 0      ? "lora.dropout"
                                                         : nullptr;
  if (key != nullptr && config.lora.rank == 0)
    throw UsageError("{} is set, but lora.rank is 0, which trains all weights; set lora.rank, or remove {}", key, key);
  const Adapters adapters(model, config.lora);
  if (!adapters) return;
  model.description += fmt::format(", frozen under LoRA of rank {} ({:.0f} trained parameters)", config.lora.rank,
                                   adapters.parameter_count());
  if (model.folder.empty())
    model.notices.emplace_back(
        "LoRA freezes the model's random first weights; set model.path to adapt a trained model");
  if (model.vocabulary > model.stored_vocabulary)
    model.notices.emplace_back("LoRA freezes the embedding, so the new tokens' rows keep their first values");
}

double trained_parameter_count(const Model& model, const Config& config) {
  const Adapters adapters(model, config.lora);
  return adapters ? adapters.parameter_count() : model.parameter_count;
}

void annotate_with_adapters(State& state, const SavedAdapters& adapters) {
  const nlohmann::json record = {{"rank", adapters.keys.rank},
                                 {"alpha", adapters.keys.alpha},
                                 {"dropout", adapters.keys.dropout},
                                 {"targets", adapters.keys.targets},
                                 {"base", adapters.base}};
  // A path need not be UTF-8. One that is not can be named again by a link.
  state.annotate(kAdaptersAnnotation, record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

std::optional<SavedAdapters> read_saved_adapters(const std::filesystem::path& checkpoint) {
  const auto annotations = read_annotations(checkpoint);
  if (!annotations.contains(kAdaptersAnnotation)) return std::nullopt;
  const nlohmann::json record = detail::parse_json_object(annotations.at(kAdaptersAnnotation), checkpoint);
  return SavedAdapters{{record.at("rank"), record.at("alpha"), record.at("dropout"), record.at("targets")},
                       record.at("base")};
}

}  // namespace braid::train
