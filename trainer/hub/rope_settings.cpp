#include "hub/rope_settings.h"

#include "hub/rope_scaling.h"

#include <algorithm>

namespace braid::train {
namespace {

using nlohmann::json;

constexpr const char* kPartial = "partial_rotary_factor";

json object_in(const JsonSettings& settings, const char* key) {
  json object = settings.get(key, json::object());
  if (!object.is_object()) settings.refuse(key, "an object or null");
  return object;
}

/// Reads the RoPE of `object`, which is the setting `name`.
Rope read_rope(RopeForm form, const JsonSettings& settings, const std::string& name, json object, double theta,
               DecoderConfig& model) {
  for (const char* key : {"rope_type", "type"}) {
    if (form == RopeForm::Phi3 && object.contains(key) && (object[key] == "su" || object[key] == "yarn"))
      object[key] = "longrope";
  }
  if (settings.has(kOriginalContext)) object[kOriginalContext] = settings.size(kOriginalContext);
  const JsonSettings rope{std::move(object)};
  if (form == RopeForm::Phi3) {
    model.rotary_fraction = rope.number(kPartial, settings.number(kPartial, 1));
  } else {
    settings.require(kPartial, 1);
    rope.require(kPartial, 1);
  }
  Rope result{rope.number("rope_theta", theta),
              read_scaling(rope, model.max_positions, model.latent_attention.has_value())};
  for (const std::string& key : rope.unknown()) settings.without_effect.push_back(fmt::format("{}.{}", name, key));
  return result;
}

void set_rope(DecoderConfig& model, Rope rope) {
  model.rope_theta = rope.theta;
  model.rope_scaling = std::move(rope.scaling);
}

void read_one_rope(RopeForm form, const JsonSettings& settings, DecoderConfig& model) {
  const json scaling = object_in(settings, "rope_scaling");
  const json parameters = object_in(settings, "rope_parameters");
  const double theta = settings.number("rope_theta", Rope().theta);
  set_rope(model, scaling.empty() ? read_rope(form, settings, "rope_parameters", parameters, theta, model)
                                  : read_rope(form, settings, "rope_scaling", scaling, theta, model));
  if (!scaling.empty() && !parameters.empty() && parameters != scaling)
    settings.without_effect.emplace_back("rope_parameters");
}

void read_rope_by_layer_type(RopeForm form, const JsonSettings& settings, DecoderConfig& model) {
  const JsonSettings parameters{object_in(settings, "rope_parameters")};
  const double theta = settings.number("rope_theta", Rope().theta);
  const double local = form == RopeForm::Gemma3 ? settings.number("rope_local_base_freq", Rope().theta) : theta;
  json full = object_in(parameters, "full_attention");
  const json scaling = object_in(settings, "rope_scaling");
  if (scaling.contains("type")) full.erase("rope_type");
  full.update(scaling);
  const char* name = scaling.empty() ? "rope_parameters.full_attention" : "rope_scaling";
  set_rope(model, read_rope(form, settings, name, full, theta, model));
  model.sliding_rope = read_rope(form, settings, "rope_parameters.sliding_attention",
                                 object_in(parameters, "sliding_attention"), local, model);
  // transformers adds this type to the settings of a model that has only one type of layer.
  if (parameters.get("rope_type", "default") != "default")
    settings.without_effect.emplace_back("rope_parameters.rope_type");
  for (const std::string& key : parameters.unknown()) settings.without_effect.push_back("rope_parameters." + key);
}

json rope_parameters(const Rope& rope, int64_t context) {
  json parameters = rope.scaling ? scaling_settings(*rope.scaling, context) : json{{"rope_type", "default"}};
  parameters["rope_theta"] = rope.theta;
  return parameters;
}

/// transformers 4 refuses a Phi-3 whose `rope_scaling` has any key but `type` and the two lists of factors.
std::optional<std::string> write_phi3_rope(const DecoderConfig& model, json& settings) {
  settings[kPartial] = model.rotary_fraction;
  if (!model.rope_scaling) return std::nullopt;
  if (model.rope_scaling->type != RopeScaling::Type::LongRope) {
    throw UsageError(
        "transformers scales a phi3's RoPE only by longrope, but the scaling is {}; set model.rope_scaling to none, or "
        "leave it as the model has it",
        scaling_name(*model.rope_scaling));
  }
  json& scaling = settings["rope_scaling"];
  scaling["type"] = scaling["rope_type"];
  for (const char* key : {"rope_type", "factor", kOriginalContext}) scaling.erase(key);
  if (!scaling.contains("attention_factor")) return std::nullopt;
  return "transformers 4 cannot load a phi3 whose LongRoPE has a factor of its own, so an export needs transformers 5";
}

std::optional<std::string> write_olmo2_rope(const DecoderConfig& model, json& settings) {
  if (!model.rope_scaling) return std::nullopt;
  if (model.rope_scaling->type != RopeScaling::Type::Linear)
    return "transformers 4 scales an olmo2's RoPE only linearly, so an export needs transformers 5";
  settings["rope_scaling"] = {{"type", "linear"}, {"factor", model.rope_scaling->factor}};
  return std::nullopt;
}

std::optional<std::string> write_sliding_rope(RopeForm form, const DecoderConfig& model, json& settings) {
  const Rope sliding = model.sliding_rope.value_or(model.rope());
  if (form == RopeForm::Gemma3) settings["rope_local_base_freq"] = sliding.theta;
  if (!model.has_sliding_block()) return std::nullopt;
  if (!sliding.scaling && (form == RopeForm::Gemma3 || sliding.theta == model.rope_theta)) {
    if (form == RopeForm::Gemma3 || !model.rope_scaling) return std::nullopt;
    return "rope_scaling applies to the layers with full attention, as in transformers 4.57 and 5.27. "
           "transformers 5.9 also scales the sliding layers, and gives another loss";
  }
  const int64_t context = model.max_positions;
  if (model.sliding_rope) {
    settings["rope_parameters"] = {{"full_attention", rope_parameters(model.rope(), context)},
                                   {"sliding_attention", rope_parameters(sliding, context)}};
  } else {
    settings["rope_parameters"] = settings["rope_scaling"];
  }
  return "transformers 4 has no setting for the RoPE of this model's sliding layers, and would run another model";
}

}  // namespace

void read_rope_settings(RopeForm form, const JsonSettings& settings, DecoderConfig& model) {
  const json parameters = object_in(settings, "rope_parameters");
  const bool is_flat = !parameters.empty() && !parameters.contains("full_attention");
  if (form == RopeForm::Gemma3 || (form == RopeForm::Olmo3 && !is_flat))
    return read_rope_by_layer_type(form, settings, model);
  read_one_rope(form, settings, model);
  // The versions of transformers that save one `rope_parameters` for an OLMo 3 also scale all of its blocks by them.
  if (form == RopeForm::Olmo3 && !model.rope_scaling) model.sliding_rope = model.rope();
}

void apply_rope_keys(RopeForm form, const Config& job, int64_t unscaled_context, DecoderConfig& model) {
  const auto& keys = job.model;
  if (job.given.contains("model.rope_theta")) {
    model.rope_theta = keys.rope_theta;
    if (form == RopeForm::Olmo3 && model.sliding_rope) model.sliding_rope->theta = keys.rope_theta;
  }
  std::optional<RopeScaling>& scaling = model.rope_scaling;
  if (keys.rope_scaling == "none") {
    scaling.reset();
  } else if (!keys.rope_scaling.empty() && !(scaling && scaling_name(*scaling) == keys.rope_scaling)) {
    scaling = RopeScaling{.type = scaling_type(keys.rope_scaling).value(),
                          .original_seq_len = scaling ? scaling->original_seq_len : unscaled_context};
    // As DeepSeek has it, so that YaRN scales all of a score, and not only the part that rotates.
    if (model.latent_attention && scaling->type == RopeScaling::Type::Yarn)
      scaling->mscale = scaling->mscale_all_dim = 1;
  }
  if (!job.given.contains("model.rope_factor")) return;
  if (!scaling)
    throw UsageError("model.rope_factor is set, but RoPE is not scaled; set model.rope_scaling, or remove it");
  if (scaling->type == RopeScaling::Type::LongRope)
    throw UsageError("model.rope_factor is set, but the model's LongRoPE has a factor for each pair; remove it");
  scaling->factor = keys.rope_factor;
}

std::optional<std::string> write_rope_settings(RopeForm form, const DecoderConfig& model, json& settings) {
  const std::optional<RopeScaling>& scaling = model.rope_scaling;
  settings.erase("rope_parameters");
  settings["rope_theta"] = model.rope_theta;
  settings["rope_scaling"] = scaling ? scaling_settings(*scaling, model.max_positions) : json();
  // transformers 5 prefers this setting to the one in `rope_scaling`, and transformers 4 needs it for LongRoPE.
  if (form != RopeForm::Phi3) settings.erase(kOriginalContext);
  if (scaling && scaling->type == RopeScaling::Type::LongRope) settings[kOriginalContext] = scaling->original_seq_len;
  if (form == RopeForm::Phi3) return write_phi3_rope(model, settings);
  if (form == RopeForm::Olmo2) return write_olmo2_rope(model, settings);
  return form == RopeForm::Usual ? std::nullopt : write_sliding_rope(form, model, settings);
}

json adjustable_rope_settings(const DecoderConfig& model) {
  json scaling = model.rope_scaling ? scaling_settings(*model.rope_scaling, model.max_positions) : json::object();
  json adjustable = {{"model.rope_theta", model.rope_theta},
                     {"model.rope_scaling", scaling.value("rope_type", "none")},
                     {"model.rope_factor", scaling["factor"]},
                     {kPartial, model.rotary_fraction}};
  for (const char* key : {"rope_type", "factor"}) scaling.erase(key);
  adjustable.update(scaling);
  if (const Rope sliding = model.sliding_rope.value_or(model.rope());
      model.has_sliding_block() && sliding != model.rope())
    adjustable["rope_parameters.sliding_attention"] = rope_parameters(sliding, model.max_positions);
  return adjustable;
}

}  // namespace braid::train
