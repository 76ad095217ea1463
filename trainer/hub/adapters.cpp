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

/// Lists a model's projections in the order of its modules.
class ProjectionList {
 public:
  explicit ProjectionList(const Model& model) : model_(model), decoder_(model.decoder) {
    const Family::Names& names = decoder_.family.names;
    for (int64_t i = 0; i < decoder_.layers; ++i) {
      layer_ = fmt::format("{}.{}", names.blocks, i);
      add_attention(fmt::format("{}.{}.", layer_, names.attention));
      layer_ += ".mlp";
      decoder_.is_routed(i) ? add_experts(decoder_.experts.value()) : add_mlp(layer_ + ".", decoder_.ffn_dim);
    }
    layer_ = kHead;
    add(kHead, decoder_.dim, decoder_.vocab_size);
  }

  std::vector<Projection> all;

 private:
  Projection& add(const std::string& name, int64_t in, int64_t out) {
    std::string hub_name = without_last_part(model_.hub_tensor(name + ".weight").name);
    std::string holder = !all.empty() && all.back().hub_name == hub_name ? all.back().holder_of_a : name;
    return all.emplace_back(Projection{name, std::move(hub_name), layer_, in, out, false, std::move(holder)});
  }

  void add_attention(const std::string& prefix) {
    const std::optional<LatentAttention>& latent = decoder_.latent_attention;
    const int64_t queries = decoder_.heads * decoder_.head_dim;
    if (latent && latent->query_rank > 0) {
      add(prefix + "q_a_proj", decoder_.dim, latent->query_rank).is_replicated = true;
      add(prefix + "q_b_proj", latent->query_rank, queries);
    } else {
      add(prefix + "q_proj", decoder_.dim, queries);
    }
    if (latent) {
      add(prefix + "kv_a_proj_with_mqa", decoder_.dim, latent->key_value_rank + latent->rope_dim).is_replicated = true;
      add(prefix + "kv_b_proj", latent->key_value_rank,
          queries + (decoder_.heads * (latent->value_dim - latent->rope_dim)));
    } else {
      for (const char* name : {"k_proj", "v_proj"})
        add(prefix + name, decoder_.dim, decoder_.kv_heads * decoder_.head_dim);
    }
    const int64_t values = latent ? decoder_.heads * latent->value_dim : queries;
    add(prefix + std::string(decoder_.family.names.attention_output), values, decoder_.dim).is_rowwise = true;
  }

  void add_mlp(const std::string& prefix, int64_t width) {
    const Family& family = decoder_.family;
    if (family.has_gated_mlp()) add(prefix + "gate_proj", decoder_.dim, width);
    add(prefix + std::string(family.names.mlp_up), decoder_.dim, width);
    add(prefix + std::string(family.names.mlp_down), width, decoder_.dim).is_rowwise = true;
  }

  void add_experts(const ExpertsConfig& experts) {
    const std::string module = layer_ + ".experts.";
    const std::string in_hub = model_.hub_layout.prefix + module;
    for (size_t part = 0; const std::string name : {"gate_proj", "up_proj", "down_proj"}) {
      const bool is_down = name == "down_proj";
      all.push_back({.name = module + name,
                     .hub_name = in_hub + name,
                     .layer = layer_,
                     .in = is_down ? experts.ffn_dim : decoder_.dim,
                     .out = is_down ? decoder_.dim : experts.ffn_dim,
                     .is_rowwise = is_down,
                     .holder_of_a = module + name,
                     .experts = experts.routing.experts,
                     .active = experts.routing.active,
                     .aliases = {in_hub + model_.hub_layout.expert_modules.at(part++),
                                 in_hub + (is_down ? name : "gate_up_proj")}});
    }
    if (experts.shared_ffn_dim > 0) add_mlp(layer_ + ".shared_experts.", experts.shared_ffn_dim);
  }

  const Model& model_;
  const DecoderConfig& decoder_;
  std::string layer_;
};

/// The name of an adapter's matrix, which is in the child `matrix` of the projection's module.
std::string matrix_name(const std::string& projection, bool is_stack, const char* matrix) {
  return is_stack ? fmt::format("{}.{}.{}", without_last_part(projection), matrix, last_part_of(projection))
                  : fmt::format("{}.{}.weight", projection, matrix);
}

void add_once(std::vector<std::string>& names, std::string name) {
  if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
}

}  // namespace

std::string Projection::a() const { return matrix_name(holder_of_a, experts > 0, "lora_A"); }
std::string Projection::b() const { return matrix_name(name, experts > 0, "lora_B"); }

bool Projection::is_named_by(const std::string& target) const {
  const auto matches = [&](const std::string& one) { return is_lora_target(one, target); };
  return matches(hub_name) || std::ranges::any_of(aliases, matches);
}

double lora_alpha(const LoraKeys& keys) { return keys.alpha > 0 ? keys.alpha : 2 * static_cast<double>(keys.rank); }

Adapters::Adapters(const Model& model, const LoraKeys& keys) : options_{.rank = keys.rank, .dropout = keys.dropout} {
  if (keys.rank == 0) return;
  options_.alpha = lora_alpha(keys);
  const std::vector<Projection> all = ProjectionList(model).all;
  std::vector<std::string> choices;
  for (const Projection& projection : all) add_once(choices, last_part_of(projection.hub_name));

  for (const std::string& target : keys.targets.empty() ? std::vector<std::string>{kAllLinear} : keys.targets) {
    if (target == kAllLinear) {
      for (auto choice = choices.begin(); *choice != kHead; ++choice) add_once(targets_, *choice);
    } else if (std::ranges::any_of(all, [&](const Projection& one) { return one.is_named_by(target); })) {
      add_once(targets_, target);
    } else {
      throw UsageError("lora.targets has '{}', which is no projection of this {}; {}", target,
                       model.decoder.family.name, detail::suggest(target, choices));
    }
  }
  for (const Projection& projection : all) {
    if (std::ranges::none_of(targets_, std::bind_front(&Projection::is_named_by, &projection))) continue;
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

double Adapters::pair_size(const Projection& projection, int64_t tp) const {
  const int64_t parts = projection.is_replicated ? 1 : tp;
  const int64_t in = projection.is_rowwise ? at::ceil_div(projection.in, parts) : projection.in;
  const int64_t out = projection.is_rowwise ? projection.out : at::ceil_div(projection.out, parts);
  return static_cast<double>(options_.rank * (out + (projection.holds_a() ? in : 0)));
}

double Adapters::parameter_count(const Projection& projection, int64_t tp, int64_t ep) const {
  return pair_size(projection, tp) * static_cast<double>(std::max<int64_t>(at::ceil_div(projection.experts, ep), 1));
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

std::optional<SavedAdapters> read_saved_adapters(const std::filesystem::path& checkpoint,
                                                 const std::map<std::string, std::string>& annotations) {
  if (!annotations.contains(kAdaptersAnnotation)) return std::nullopt;
  const nlohmann::json record = detail::parse_json_object(annotations.at(kAdaptersAnnotation), checkpoint);
  try {
    nlohmann::json base = record.at("base");
    base["seed"] = detail::whole_number(base.at("seed"));
    return SavedAdapters{
        {detail::whole_number(record.at("rank")), record.at("alpha"), record.at("dropout"), record.at("targets")},
        base};
  } catch (const nlohmann::json::exception& error) {
    throw DamagedCheckpoint("'{}' does not describe its LoRA adapters as braid does: {}; use another checkpoint",
                            checkpoint.string(), error.what());
  }
}

}  // namespace braid::train
