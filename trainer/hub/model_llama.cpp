#include <braid/models/llama.h>
#include <braid/schedule/schedule.h>

#include "hub/architecture.h"

#include <fmt/ranges.h>

#include <array>

namespace braid::train {
namespace {

struct LlamaFlavour {
  std::string_view name;
  LlamaConfig shape;
};

// clang-format off
constexpr std::array kLlamaFlavours = {
  LlamaFlavour{"tiny",  {.vocab_size = 256,  .dim = 128, .layers = 4, .heads = 4,  .ffn_dim = 384}},
  LlamaFlavour{"debug", {.vocab_size = 2048, .dim = 256, .layers = 8, .heads = 16, .ffn_dim = 768}},
  LlamaFlavour{"small", {.vocab_size = 8192, .dim = 512, .layers = 8, .heads = 8,  .kv_heads = 4, .ffn_dim = 1536}},
  LlamaFlavour{"135M",  {.vocab_size = 49152, .dim = 576, .layers = 30, .heads = 9, .kv_heads = 3, .ffn_dim = 1536,
                    .rope_theta = 100000, .tied_head = true}},
  LlamaFlavour{"1B",    {.vocab_size = 128256, .dim = 2048, .layers = 16, .heads = 32, .kv_heads = 8, .ffn_dim = 8192,
                    .rope_scaling = RopeScaling{.factor = 32}, .tied_head = true}},
  LlamaFlavour{"8B",    {.vocab_size = 128256, .dim = 4096, .layers = 32, .heads = 32, .kv_heads = 8, .ffn_dim = 14336,
                    .rope_scaling = RopeScaling{}}},
  LlamaFlavour{"70B",   {.vocab_size = 128256, .dim = 8192, .layers = 80, .heads = 64, .kv_heads = 8, .ffn_dim = 28672,
                    .rope_scaling = RopeScaling{}}},
  LlamaFlavour{"405B",  {.vocab_size = 128256, .dim = 16384, .layers = 126, .heads = 128, .kv_heads = 8, .ffn_dim = 53248,
                    .rope_scaling = RopeScaling{}}},
};
// clang-format on

double count_parameters(const LlamaConfig& shape) {
  const int64_t block = (2 * (shape.heads + shape.kv_heads) * shape.head_dim) + (3 * shape.ffn_dim) + 2;
  const int64_t rows = (shape.layers * block) + ((shape.tied_head ? 1 : 2) * shape.vocab_size) + 1;
  return static_cast<double>(rows) * static_cast<double>(shape.dim);
}

nlohmann::json shape_settings(const LlamaConfig& shape) {
  return {{"model_type", "llama"},
          {"vocab_size", shape.vocab_size},
          {"hidden_size", shape.dim},
          {"num_hidden_layers", shape.layers},
          {"num_attention_heads", shape.heads},
          {"num_key_value_heads", shape.kv_heads},
          {"head_dim", shape.head_dim},
          {"intermediate_size", shape.ffn_dim},
          {"tie_word_embeddings", shape.tied_head}};
}

/// Null without scaling.
nlohmann::json scaling_settings(const std::optional<RopeScaling>& scaling) {
  if (!scaling) return nullptr;
  return {{"rope_type", "llama3"},
          {"factor", scaling->factor},
          {"low_freq_factor", scaling->low_freq_factor},
          {"high_freq_factor", scaling->high_freq_factor},
          {"original_max_position_embeddings", scaling->original_seq_len}};
}

nlohmann::json padding_setting(const LlamaConfig& shape) {
  return shape.padding_token ? nlohmann::json(*shape.padding_token) : nlohmann::json();
}

nlohmann::json adjustable_settings(const LlamaConfig& shape) {
  nlohmann::json scaling = scaling_settings(shape.rope_scaling);
  return {{"model.norm_eps", shape.norm_eps},
          {"model.rope_theta", shape.rope_theta},
          {"model.rope_scaling", shape.rope_scaling ? "llama3" : "none"},
          {"model.rope_factor", scaling["factor"]},
          {"low_freq_factor", scaling["low_freq_factor"]},
          {"high_freq_factor", scaling["high_freq_factor"]},
          {"original_max_position_embeddings", scaling["original_max_position_embeddings"]},
          {"pad_token_id", padding_setting(shape)}};
}

/// RoPE is written as transformers 4 has it. transformers 5 reads that too, while 4 ignores the rope_parameters of 5.
nlohmann::json llama_settings(const LlamaConfig& shape, int64_t context) {
  nlohmann::json settings = shape_settings(shape);
  settings.update({{"architectures", {"LlamaForCausalLM"}},
                   {"max_position_embeddings", context},
                   {"rms_norm_eps", shape.norm_eps},
                   {"rope_theta", shape.rope_theta},
                   {"rope_scaling", scaling_settings(shape.rope_scaling)},
                   {"pad_token_id", padding_setting(shape)}});
  return settings;
}

/// A scaling that the keys switch on stretches RoPE beyond `unscaled_context`.
void apply_rope_keys(const Config& config, int64_t unscaled_context, LlamaConfig& shape) {
  const auto& keys = config.model;
  change_if_given(config, "model.rope_theta", shape.rope_theta, keys.rope_theta);
  if (keys.rope_scaling == "none") shape.rope_scaling.reset();
  if (keys.rope_scaling == "llama3" && !shape.rope_scaling)
    shape.rope_scaling = RopeScaling{.original_seq_len = unscaled_context};
  if (!config.given.contains("model.rope_factor")) return;
  if (!shape.rope_scaling)
    throw UsageError(
        "model.rope_factor is set, but RoPE is not scaled; set model.rope_scaling to llama3, or remove it");
  shape.rope_scaling->factor = keys.rope_factor;
}

Model llama_model(LlamaConfig shape, int64_t context, const Config& config) {
  shape = shape.resolved();
  shape.seq_len = config.training.seq_len;
  return {
      .description = fmt::format("Llama of {} layers, dim {}, {} heads, {} KV heads, FFN {}, vocabulary {}",
                                 shape.layers, shape.dim, shape.heads, shape.kv_heads, shape.ffn_dim, shape.vocab_size),
      .sizes = {shape.dim, shape.layers, shape.heads, shape.kv_heads, shape.head_dim, shape.ffn_dim, /*gated=*/true,
                shape.tied_head},
      .vocabulary = shape.vocab_size,
      .parameter_count = count_parameters(shape),
      .context = context,
      .block_prefix = "layers.",
      .layers = std::bind_front(llama_layers, shape),
      .plan = std::bind_front(llama_plan, shape),
      .hub_tensor =
          [](const std::string& name) { return HubTensor{name.starts_with("lm_head.") ? name : "model." + name}; },
      .shape = shape_settings(shape),
      .adjustable = adjustable_settings(shape),
      .settings = llama_settings(shape, context)};
}

Model llama_from_keys(const Config& config) {
  const auto& keys = config.model;
  LlamaConfig shape{.vocab_size = 256, .ffn_dim = 3 * keys.dim};
  for (const LlamaFlavour& flavour : kLlamaFlavours) {
    if (flavour.name == keys.flavour) shape = flavour.shape;
  }
  apply_common_keys(config, shape);
  change_if_given(config, "model.kv_heads", shape.kv_heads, keys.kv_heads);
  change_if_given(config, "model.head_dim", shape.head_dim, keys.head_dim);
  apply_rope_keys(config, RopeScaling().original_seq_len, shape);
  return llama_model(shape, config.training.seq_len, config);
}

/// Reads RoPE as transformers 5 does, and returns the settings inside its object that braid does not know.
std::vector<std::string> read_rope(const JsonSettings& settings, int64_t context, LlamaConfig& shape) {
  const nlohmann::json none = nlohmann::json::object();
  const nlohmann::json scaling = settings.get("rope_scaling", none);
  const nlohmann::json parameters = settings.get("rope_parameters", none);
  const JsonSettings rope{scaling.empty() ? parameters : scaling};
  if (!rope.object.is_object()) throw UsageError("rope_scaling and rope_parameters must be objects or null");
  settings.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  shape.rope_theta = rope.number("rope_theta", settings.number("rope_theta", 10000));

  constexpr const char* kOriginal = "original_max_position_embeddings";
  const int64_t original = settings.size(kOriginal, rope.size(kOriginal, context));
  const char* type = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  if (rope.get(type, "default") == "llama3") {
    shape.rope_scaling = RopeScaling{.factor = rope.number("factor"),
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

Model llama_from_settings(const JsonSettings& settings, const Config& config) {
  settings.require("hidden_act", "silu");
  settings.require("attention_bias", false);
  settings.require("mlp_bias", false);
  settings.require("attention_dropout", 0);
  settings.require("rope_interleaved", false);
  LlamaConfig shape{.vocab_size = settings.size("vocab_size"),
                    .dim = settings.size("hidden_size"),
                    .layers = settings.size("num_hidden_layers", {}, schedule::kMaxStages),
                    .heads = settings.size("num_attention_heads"),
                    .kv_heads = settings.size("num_key_value_heads", 0),
                    .head_dim = settings.size("head_dim", 0),
                    .ffn_dim = settings.size("intermediate_size"),
                    .norm_eps = settings.number("rms_norm_eps", 1e-6),
                    .tied_head = settings.flag("tie_word_embeddings", false)};
  const int64_t context = settings.size("max_position_embeddings", 2048, int64_t{1} << 31);
  std::vector<std::string> unused = read_rope(settings, context, shape);
  apply_rope_keys(config, context, shape);

  // As in torch.nn.Embedding, a negative index counts from the end.
  const nlohmann::json padding = settings.get("pad_token_id", nullptr);
  if (padding.is_number_integer() && padding >= -shape.vocab_size && padding < shape.vocab_size) {
    shape.padding_token = (padding.get<int64_t>() + shape.vocab_size) % shape.vocab_size;
  } else if (!padding.is_null()) {
    unused.push_back(fmt::format("pad_token_id ({} is no row of the embedding)", padding.dump()));
  }

  Model model = llama_model(shape, context, config);
  if (shape.padding_token) model.settings["pad_token_id"] = padding;
  if (!unused.empty())
    model.notices.push_back(fmt::format("these settings of config.json have no effect: {}", fmt::join(unused, ", ")));
  return model;
}

}  // namespace

Architecture llama_architecture() {
  Architecture llama{
      .name = "llama",
      .own_keys = {"model.kv_heads", "model.head_dim", "model.rope_theta", "model.rope_scaling", "model.rope_factor"},
      .harmless = {"pretraining_tp", "is_llama_config", "max_sequence_length"},
      .aliases = {"rope_parameters", "original_max_position_embeddings"},
      .from_keys = llama_from_keys,
      .from_settings = llama_from_settings};
  for (const LlamaFlavour& flavour : kLlamaFlavours) llama.flavours.emplace_back(flavour.name);
  return llama;
}

}  // namespace braid::train
