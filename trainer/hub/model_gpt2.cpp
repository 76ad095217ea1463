#include <braid/models/gpt2.h>
#include <braid/schedule/schedule.h>

#include "hub/architecture.h"

#include <array>

namespace braid::train {
namespace {

struct Gpt2Flavour {
  std::string_view name;
  Gpt2Config shape;
};

constexpr std::array kGpt2Flavours = {
    Gpt2Flavour{"gpt2-tiny", {.vocab_size = 257, .positions = 256, .dim = 128, .layers = 4, .heads = 4}},
    Gpt2Flavour{"gpt2", {}},
    Gpt2Flavour{"gpt2-medium", {.dim = 1024, .layers = 24, .heads = 16}},
    Gpt2Flavour{"gpt2-large", {.dim = 1280, .layers = 36, .heads = 20}},
    Gpt2Flavour{"gpt2-xl", {.dim = 1600, .layers = 48, .heads = 25}},
};

// Hugging Face keeps a block's matrices as [in, out], and those of the query, key and value side by side.
HubTensor gpt2_hub_tensor(const std::string& name) {
  if (name.starts_with("lm_head.")) return {name};
  const bool is_matrix = name.starts_with("h.") && name.ends_with(".weight") && name.find(".ln_") == std::string::npos;
  HubTensor tensor{"transformer." + name, is_matrix};
  constexpr std::array<std::string_view, 3> kPacked = {"q_proj", "k_proj", "v_proj"};
  for (int part = 0; part < std::ssize(kPacked); ++part) {
    const size_t at = tensor.name.find(kPacked[part]);
    if (at != std::string::npos) return {tensor.name.replace(at, kPacked[part].size(), "c_attn"), is_matrix, part, 3};
  }
  return tensor;
}

Model gpt2_model(Gpt2Config shape, const Config& config) {
  for (double* dropout : {&shape.embedding_dropout, &shape.attention_dropout, &shape.residual_dropout}) {
    change_if_given(config, "model.dropout", *dropout, config.model.dropout);
  }
  shape = shape.resolved();
  shape.seq_len = config.training.seq_len;
  const auto dim = static_cast<double>(shape.dim);
  const int64_t block_rows = (4 * shape.dim) + (2 * shape.ffn_dim) + 9;
  const int64_t rows =
      (shape.layers * block_rows) + ((shape.tied_head ? 1 : 2) * shape.vocab_size) + shape.positions + 2;
  const nlohmann::json sizes = {{"model_type", "gpt2"},           {"vocab_size", shape.vocab_size},
                                {"n_positions", shape.positions}, {"n_embd", shape.dim},
                                {"n_layer", shape.layers},        {"n_head", shape.heads},
                                {"n_inner", shape.ffn_dim},       {"tie_word_embeddings", shape.tied_head}};
  const nlohmann::json dropouts = {{"embd_pdrop", shape.embedding_dropout},
                                   {"attn_pdrop", shape.attention_dropout},
                                   {"resid_pdrop", shape.residual_dropout}};
  const bool one_dropout =
      shape.embedding_dropout == shape.attention_dropout && shape.attention_dropout == shape.residual_dropout;
  nlohmann::json settings = {{"architectures", {"GPT2LMHeadModel"}}, {"layer_norm_epsilon", shape.norm_eps}};
  settings.update(sizes);
  settings.update(dropouts);
  return {.description = fmt::format("GPT-2 of {} layers, dim {}, {} heads, FFN {}, vocabulary {}", shape.layers,
                                     shape.dim, shape.heads, shape.ffn_dim, shape.vocab_size),
          .sizes = {shape.dim, shape.layers, shape.heads, shape.heads, shape.dim / shape.heads, shape.ffn_dim,
                    /*gated=*/false, shape.tied_head, shape.attention_dropout > 0},
          .vocabulary = shape.vocab_size,
          .parameter_count = (static_cast<double>(rows) * dim) + static_cast<double>(shape.layers * shape.ffn_dim),
          .context = shape.positions,
          .context_is_limit = true,
          .block_prefix = "h.",
          .reads_sample_keys = true,
          .layers = std::bind_front(gpt2_layers, shape),
          .plan = std::bind_front(gpt2_plan, shape),
          .hub_tensor = gpt2_hub_tensor,
          .shape = sizes,
          .adjustable = {{"model.dropout", one_dropout ? dropouts["resid_pdrop"] : dropouts},
                         {"model.norm_eps", shape.norm_eps}},
          .settings = settings};
}

Model gpt2_from_keys(const Config& config) {
  const auto& keys = config.model;
  Gpt2Config shape{.vocab_size = 256, .positions = config.training.seq_len};
  for (const Gpt2Flavour& flavour : kGpt2Flavours) {
    if (flavour.name == keys.flavour) shape = flavour.shape;
  }
  apply_common_keys(config, shape);
  change_if_given(config, "model.positions", shape.positions, keys.positions);
  return gpt2_model(shape, config);
}

Model gpt2_from_settings(const JsonSettings& settings, const Config& config) {
  if (settings.get("activation_function", "") != "gelu_pytorch_tanh")
    settings.require("activation_function", "gelu_new");
  settings.require("scale_attn_weights", true);
  settings.require("scale_attn_by_inverse_layer_idx", false);
  settings.require("add_cross_attention", false);
  // transformers also takes four sizes under the names that other models have for them, and prefers those.
  const auto size = [&](const char* key, const char* alias, int64_t fallback, int64_t most = 1 << 24) {
    return settings.size(alias, settings.size(key, fallback, most), most);
  };
  const Gpt2Config usual;
  return gpt2_model({.vocab_size = settings.size("vocab_size", usual.vocab_size),
                     .positions = size("n_positions", "max_position_embeddings", usual.positions),
                     .dim = size("n_embd", "hidden_size", usual.dim),
                     .layers = size("n_layer", "num_hidden_layers", usual.layers, schedule::kMaxStages),
                     .heads = size("n_head", "num_attention_heads", usual.heads),
                     .ffn_dim = settings.size("n_inner", 0),
                     .embedding_dropout = settings.number("embd_pdrop", usual.embedding_dropout),
                     .attention_dropout = settings.number("attn_pdrop", usual.attention_dropout),
                     .residual_dropout = settings.number("resid_pdrop", usual.residual_dropout),
                     .norm_eps = settings.number("layer_norm_epsilon", usual.norm_eps),
                     .tied_head = settings.flag("tie_word_embeddings", true)},
                    config);
}

}  // namespace

Architecture gpt2_architecture() {
  Architecture gpt2{.name = "gpt2",
                    .own_keys = {"model.positions", "model.dropout"},
                    .harmless = {"n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
                                 "summary_proj_to_labels", "summary_type", "summary_use_proj"},
                    .aliases = {"max_position_embeddings", "hidden_size", "num_hidden_layers", "num_attention_heads"},
                    .from_keys = gpt2_from_keys,
                    .from_settings = gpt2_from_settings};
  for (const Gpt2Flavour& flavour : kGpt2Flavours) gpt2.flavours.emplace_back(flavour.name);
  return gpt2;
}

}  // namespace braid::train
