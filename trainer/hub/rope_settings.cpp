#include "hub/rope_settings.h"

namespace braid::train {
namespace {

/// Returns null for RoPE without scaling.
nlohmann::json scaling_settings(const std::optional<RopeScaling>& scaling) {
  if (!scaling) return nullptr;
  return {{"rope_type", "llama3"},
          {"factor", scaling->factor},
          {"low_freq_factor", scaling->low_freq_factor},
          {"high_freq_factor", scaling->high_freq_factor},
          {"original_max_position_embeddings", scaling->original_seq_len}};
}

}  // namespace

std::vector<std::string> read_rope_settings(const JsonSettings& settings, DecoderConfig& model) {
  const nlohmann::json none = nlohmann::json::object();
  const nlohmann::json scaling = settings.get("rope_scaling", none);
  const nlohmann::json parameters = settings.get("rope_parameters", none);
  const JsonSettings rope{scaling.empty() ? parameters : scaling};
  if (!rope.object.is_object()) throw UsageError("rope_scaling and rope_parameters must be objects or null");
  settings.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  model.rope_theta = rope.number("rope_theta", settings.number("rope_theta", model.rope_theta));

  constexpr const char* kOriginal = "original_max_position_embeddings";
  const int64_t original = settings.size(kOriginal, rope.size(kOriginal, model.max_positions));
  const char* type = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  if (rope.get(type, "default") == "llama3") {
    model.rope_scaling = RopeScaling{.factor = rope.number("factor"),
                                     .low_freq_factor = rope.number("low_freq_factor"),
                                     .high_freq_factor = rope.number("high_freq_factor"),
                                     .original_seq_len = original};
  } else if (rope.get(type, "default") != "default") {
    rope.refuse(type, R"("default" or "llama3" for braid's RoPE)");
  }
  std::vector<std::string> unused;
  for (const std::string& key : rope.unknown())
    unused.push_back(fmt::format("{}.{}", scaling.empty() ? "rope_parameters" : "rope_scaling", key));
  if (!scaling.empty() && !parameters.empty() && parameters != scaling) unused.emplace_back("rope_parameters");
  return unused;
}

void apply_rope_keys(const Config& job, int64_t unscaled_context, DecoderConfig& model) {
  const auto& keys = job.model;
  if (job.given.contains("model.rope_theta")) model.rope_theta = keys.rope_theta;
  if (keys.rope_scaling == "none") model.rope_scaling.reset();
  if (keys.rope_scaling == "llama3" && !model.rope_scaling)
    model.rope_scaling = RopeScaling{.original_seq_len = unscaled_context};
  if (!job.given.contains("model.rope_factor")) return;
  if (!model.rope_scaling)
    throw UsageError(
        "model.rope_factor is set, but RoPE is not scaled; set model.rope_scaling to llama3, or remove it");
  model.rope_scaling->factor = keys.rope_factor;
}

nlohmann::json rope_settings(const DecoderConfig& model) {
  return {{"rope_theta", model.rope_theta}, {"rope_scaling", scaling_settings(model.rope_scaling)}};
}

nlohmann::json adjustable_rope_settings(const DecoderConfig& model) {
  nlohmann::json scaling = scaling_settings(model.rope_scaling);
  return {{"model.rope_theta", model.rope_theta},
          {"model.rope_scaling", model.rope_scaling ? "llama3" : "none"},
          {"model.rope_factor", scaling["factor"]},
          {"low_freq_factor", scaling["low_freq_factor"]},
          {"high_freq_factor", scaling["high_freq_factor"]},
          {"original_max_position_embeddings", scaling["original_max_position_embeddings"]}};
}

}  // namespace braid::train
