#include <braid/base/files.h>
#include <braid/checkpoint/json.h>
#include <braid/checkpoint/safetensors.h>
#include <braid/schedule/schedule.h>
#include <braid/train/hugging_face.h>

#include <fmt/ranges.h>

#include <cstring>
#include <optional>

namespace braid::train {
namespace {

using Json = nlohmann::json;

/// A JSON object in which null stands for a setting's default.
struct JsonSettings {
  Json object;

  bool has(const char* key) const { return object.contains(key) && !object[key].is_null(); }
  Json get(const char* key, const Json& fallback) const { return has(key) ? object[key] : fallback; }

  int64_t size(const char* key, std::optional<int64_t> fallback = {}, int64_t most = 1 << 24) const {
    if (!has(key) && fallback) return *fallback;
    const Json value = get(key, nullptr);
    if (!value.is_number_integer() || value < 1 || value > most) refuse(key, fmt::format("from 1 to {}", most));
    return value.get<int64_t>();
  }

  double number(const char* key, std::optional<double> fallback = {}) const {
    if (!has(key) && fallback) return *fallback;
    if (!get(key, nullptr).is_number()) refuse(key, "a number");
    return object[key].get<double>();
  }

  bool flag(const char* key) const {
    if (!get(key, false).is_boolean()) refuse(key, "true or false");
    return get(key, false).get<bool>();
  }

  void require(const char* key, const Json& only) const {
    if (get(key, only) != only) refuse(key, fmt::format("{} for braid's Llama", only.dump()));
  }

  [[noreturn]] void refuse(const char* key, std::string_view expected) const {
    throw UsageError("{} must be {}, but is {}", key, expected, has(key) ? object[key].dump() : "missing");
  }
};

void read_rope(const JsonSettings& settings, LlamaConfig& shape) {
  const JsonSettings rope{settings.get("rope_scaling", settings.get("rope_parameters", Json::object()))};
  if (!rope.object.is_object()) throw UsageError("rope_scaling and rope_parameters must be objects or null");
  settings.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  shape.rope_theta = rope.number("rope_theta", settings.number("rope_theta", 10000));

  const char* type = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  if (rope.get(type, "default") == "default") return;
  if (rope.get(type, "default") != "llama3") rope.refuse(type, R"("default" or "llama3" for braid's RoPE)");
  shape.rope_scaling = RopeScaling{.factor = rope.number("factor"),
                                   .low_freq_factor = rope.number("low_freq_factor"),
                                   .high_freq_factor = rope.number("high_freq_factor"),
                                   .original_seq_len = rope.size("original_max_position_embeddings")};
}

LlamaConfig llama_shape(const JsonSettings& settings) {
  settings.require("model_type", "llama");
  settings.require("hidden_act", "silu");
  settings.require("attention_bias", false);
  settings.require("mlp_bias", false);
  settings.require("attention_dropout", 0);
  settings.require("quantization_config", nullptr);
  LlamaConfig shape{.vocab_size = settings.size("vocab_size"),
                    .dim = settings.size("hidden_size"),
                    .layers = settings.size("num_hidden_layers", {}, schedule::kMaxStages),
                    .heads = settings.size("num_attention_heads"),
                    .kv_heads = settings.size("num_key_value_heads", 0),
                    .head_dim = settings.size("head_dim", 0),
                    .ffn_dim = settings.size("intermediate_size"),
                    .norm_eps = settings.number("rms_norm_eps", 1e-6),
                    .tied_head = settings.flag("tie_word_embeddings")};
  read_rope(settings, shape);
  return shape.resolved();
}

NamedTensors read_folder_tensors(const std::filesystem::path& folder) {
  const auto single = folder / "model.safetensors";
  const auto index = folder / "model.safetensors.index.json";
  if (std::filesystem::exists(single)) return read_safetensors(single);
  if (std::filesystem::exists(index)) return read_safetensors_index(index);
  throw UsageError("'{}' has neither model.safetensors nor model.safetensors.index.json; save_pretrained writes them",
                   folder.string());
}

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == b.nbytes() && std::memcmp(a.data_ptr(), b.data_ptr(), a.nbytes()) == 0;
}

}  // namespace

LlamaConfig read_llama_config(const std::filesystem::path& folder) {
  const auto file = folder / "config.json";
  std::error_code missing;
  if (!std::filesystem::exists(file, missing)) {
    throw UsageError("model.path must be a Hugging Face folder, but there is no '{}'", file.string());
  }
  const JsonSettings settings{detail::parse_json_object(detail::read_text(file), file)};
  try {
    return llama_shape(settings);
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", file.string(), error.what());
  }
}

NamedTensors read_llama_weights(const std::filesystem::path& folder, const LlamaConfig& shape) {
  constexpr std::string_view kPrefix = "model.";
  NamedTensors stored;
  for (const auto& [name, tensor] : read_folder_tensors(folder)) {
    // Old folders also hold RoPE's frequencies, which follow from config.json.
    if (!name.ends_with("rotary_emb.inv_freq"))
      stored[name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0)] = tensor;
  }
  if (shape.tied_head && stored.contains("lm_head.weight")) {
    const at::Tensor head = stored.extract("lm_head.weight").mapped();
    if (!same_bytes(head, stored.try_emplace("embed_tokens.weight", head).first->second)) {
      throw UsageError("'{}' has an lm_head.weight of its own, so tie_word_embeddings must be false", folder.string());
    }
  }

  NamedTensors weights;
  for (const Parameter& parameter : parameters(llama_layers(shape))) {
    const auto found = stored.find(parameter.name());
    if (found == stored.end()) {
      throw UsageError("'{}' lacks the tensor '{}', which its config.json calls for", folder.string(),
                       parameter.name());
    }
    const at::Tensor& tensor = found->second;
    if (tensor.sizes() != parameter.shape() || !tensor.is_floating_point()) {
      throw UsageError("tensor '{}' in '{}' is {} {}, but its config.json calls for floats {}", parameter.name(),
                       folder.string(), c10::toString(tensor.scalar_type()), tensor.sizes().vec(),
                       parameter.shape().vec());
    }
    weights.insert(stored.extract(found));
  }
  if (!stored.empty()) {
    throw UsageError("'{}' has the tensor '{}', for which its config.json has no place", folder.string(),
                     stored.begin()->first);
  }
  return weights;
}

}  // namespace braid::train
