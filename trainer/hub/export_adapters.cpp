#include <braid/checkpoint/safetensors.h>

#include "hub/adapters.h"
#include "hub/base_model.h"
#include "hub/end_tokens.h"
#include "hub/export.h"
#include "hub/export_folder.h"
#include "hub/export_steps.h"
#include "support/console.h"

#include <ATen/ATen.h>

namespace braid::train {
namespace {

constexpr const char* kBaseInExport = "base";
constexpr const char* kPeftPrefix = "base_model.model.";

/// The adapted projections that make up each of transformers 5's stacks of experts, by the stack's name.
using Stacks = std::map<std::string, std::vector<Projection>>;

Stacks stacks_of(const Adapters& adapters) {
  Stacks stacks;
  for (const Projection& projection : adapters.projections()) {
    if (projection.experts > 0) stacks[projection.aliases.back()].push_back(projection);
  }
  return stacks;
}

/// PEFT has one adapter for `gate_up_proj`. It equals the two of its halves if its A holds both As, and its B holds the
/// Bs on a block diagonal. PEFT flattens the experts into the dimension of the rank: A is [experts, rank, in], and B is
/// [out, rank, experts].
void add_stacks(NamedTensors& tensors, const Stacks& stacks,
                const std::function<at::Tensor(const std::string&)>& read) {
  for (const auto& [name, parts] : stacks) {
    std::string module = name.substr(0, name.rfind('.'));
    const bool is_fused = !parts.front().is_rowwise;
    // Each adapted stack wraps the module once more, and `down_proj` comes last.
    if (is_fused && stacks.contains(module + ".down_proj")) module += ".base_layer";
    Tensors as;
    Tensors bs;
    for (const Projection& part : parts) {
      const int64_t above = part.name.ends_with(".up_proj") ? part.out : 0;
      as.push_back(read(part.a()));
      bs.push_back(at::constant_pad_nd(read(part.b()), {0, 0, above, is_fused ? part.out - above : 0}));
    }
    tensors[kPeftPrefix + module + ".lora_A.weight"] = at::cat(as, 1).flatten(0, 1);
    tensors[kPeftPrefix + module + ".lora_B.weight"] = at::cat(bs, 2).permute({1, 2, 0}).flatten(1).contiguous();
  }
}

/// PEFT's tensors. A fused module's B has the rows of its parts' Bs, and no matrix is transposed.
NamedTensors peft_tensors(const Model& model, const Adapters& adapters, TensorStore& store, const std::string& dtype) {
  NamedTensors tensors;
  HubTensorAssembler assembler;
  const auto read = [&](const std::string& name) { return for_export(store.whole(name), name, dtype); };
  add_stacks(tensors, stacks_of(adapters), read);
  for (const Projection& projection : adapters.projections()) {
    if (projection.experts > 0) continue;
    const std::string module = kPeftPrefix + projection.hub_name;
    if (projection.holds_a()) tensors[module + ".lora_A.weight"] = read(projection.a());
    HubTensor place = model.hub_tensor(projection.b());
    place.transposed = false;
    if (const auto whole = assembler.add(place, read(projection.b()))) tensors[module + ".lora_B.weight"] = *whole;
  }
  return tensors;
}

/// Whether transformers, given the folder in which the base was found, has the model that the adapters were trained on.
bool can_refer_to(const BaseModel& base, const Model& model) {
  const auto numbers = [](nlohmann::json settings) {
    settings.erase("model.dropout");
    return settings;
  };
  const std::optional<Model>& stored = base.stored();
  return stored && !stored->folder_is_checkpoint && !stored->is_part_of_multimodal && !base.is_kept_by_run() &&
         stored->shape == model.shape && numbers(stored->adjustable) == numbers(model.adjustable);
}

nlohmann::json as_peft_number(double value) {
  return value == std::round(value) && value < 1e15 ? nlohmann::json(static_cast<int64_t>(value))
                                                    : nlohmann::json(value);
}

/// The targets of a model with experts have their whole names, since PEFT takes a short one for transformers 4's.
void name_routed_targets(nlohmann::json& config, const Adapters& adapters) {
  config["target_modules"] = nlohmann::json::array();
  for (const Projection& projection : adapters.projections()) {
    if (projection.experts == 0 && projection.holds_a()) config["target_modules"].push_back(projection.hub_name);
  }
  const LoraOptions& options = adapters.options();
  for (const auto& [name, parts] : stacks_of(adapters)) {
    config["target_parameters"].push_back(name);
    if (parts.size() == 1) continue;
    config["rank_pattern"][name] = 2 * options.rank;
    config["alpha_pattern"][name] = as_peft_number(2 * options.alpha.value());
  }
  if (!config.contains("target_parameters") || options.dropout == 0) return;
  config["lora_dropout"] = 0;
  detail::notice(
      "PEFT refuses dropout beside adapters of experts, so the export has lora_dropout = 0; only further training is "
      "affected");
}

nlohmann::json peft_config(const Model& model, const Adapters& adapters) {
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"inference_mode", true},
                           {"r", adapters.options().rank},
                           {"lora_alpha", as_peft_number(adapters.options().alpha.value())},
                           {"lora_dropout", adapters.options().dropout},
                           {"target_modules", adapters.targets()},
                           {"fan_in_fan_out", model.hub_layout.transposed},
                           {"bias", "none"}};
  if (model.experts() > 0) name_routed_targets(config, adapters);
  return config;
}

}  // namespace

void export_adapters(const std::filesystem::path& source, const std::filesystem::path& destination,
                     const std::string& dtype) {
  ExportFolder::check_is_free(destination);
  const Model model = open_trained_model(source);
  if (!model.saved_adapters) {
    throw UsageError("--adapter is for a run with LoRA, but '{}' holds whole weights; remove --adapter",
                     model.folder.string());
  }
  const Adapters adapters(model, model.saved_adapters->keys);
  const BaseRecord& record = model.saved_adapters->base;
  BaseModel base(model);
  TensorStore store(model.folder);
  write_notices(model);

  ExportFolder folder(destination, source_files(model, store.files()));
  const std::filesystem::path partial = folder.create(".adapter_model.partial");
  write_safetensors(partial, peft_tensors(model, adapters, store, dtype), {{"format", "pt"}});
  folder.publish(partial, "adapter_model.safetensors");
  for (const auto& [name, bytes] : for_transformers(model.tokenizer)) folder.write(name, bytes);
  if (const auto found = model.settings.find(kGenerationSettings); found != model.settings.end() && found->is_object())
    folder.write(kGenerationFile, found->dump(2) + "\n");

  nlohmann::json config = peft_config(model, adapters);
  std::string base_name;
  if (can_refer_to(base, model)) {
    base_name = record.name.empty() ? canonical(base.stored()->folder).string() : record.name;
    if (!record.name.empty()) config["revision"] = record.commit;
    const auto end_tokens = [](const Model& one) {
      return token_ids(generation_settings(one).value("eos_token_id", nlohmann::json()));
    };
    if (end_tokens(model) != end_tokens(*base.stored())) {
      detail::notice(
          "PEFT stops generating at the base model's end token; to stop at the run's, pass generate the {} of '{}'",
          kGenerationFile, destination.string());
    }
  } else {
    write_model(model, StoredWeights(model).names(), std::bind_front(&BaseModel::read, &base), base.files(),
                destination / kBaseInExport, "float32");
    base_name = canonical(destination / kBaseInExport).string();
  }
  config["base_model_name_or_path"] = base_name;
  // Last, because nothing loads a folder without it.
  folder.write("adapter_config.json", config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  folder.keep();
  detail::say("Exported the adapters of {} to {}, in {}, for the base model {}.\n", model.folder.string(),
              destination.string(), dtype, base_name);
}

}  // namespace braid::train
