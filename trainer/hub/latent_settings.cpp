#include "hub/latent_settings.h"

#include <braid/error.h>

#include <algorithm>

namespace braid::train {
namespace {

void read_latent_sizes(const JsonSettings& settings, DecoderConfig& model) {
  const LatentAttention sizes{.query_rank = settings.size("q_lora_rank", 0),
                              .key_value_rank = settings.size("kv_lora_rank"),
                              .rope_dim = settings.size("qk_rope_head_dim"),
                              .value_dim = settings.size("v_head_dim")};
  if (sizes.rope_dim % 2 != 0) settings.refuse("qk_rope_head_dim", "even, because RoPE rotates pairs");
  model.latent_attention = sizes;
  model.head_dim = settings.count("qk_nope_head_dim") + sizes.rope_dim;
  model.kv_heads = model.heads;
  // transformers derives these two, and saves them.
  settings.require("qk_head_dim", model.head_dim);
  settings.require("head_dim", sizes.rope_dim);
  if (settings.size("num_key_value_heads", model.heads) != model.heads)
    settings.without_effect.emplace_back("num_key_value_heads (in latent attention, each head has its own key)");
}

void write_latent_sizes(const DecoderConfig& model, nlohmann::json& settings) {
  const LatentAttention& sizes = model.latent_attention.value();
  settings.update({{"q_lora_rank", sizes.query_rank > 0 ? nlohmann::json(sizes.query_rank) : nlohmann::json()},
                   {"kv_lora_rank", sizes.key_value_rank},
                   {"qk_rope_head_dim", sizes.rope_dim},
                   {"qk_nope_head_dim", model.head_dim - sizes.rope_dim},
                   {"v_head_dim", sizes.value_dim},
                   {"num_key_value_heads", model.heads}});
}

}  // namespace

ModelOption option::latent_attention() {
  return {.read = read_latent_sizes,
          .write = write_latent_sizes,
          .is_shape = true,
          .keys = {"model.head_dim", "model.query_rank", "model.kv_rank", "model.rope_dim", "model.value_dim"}};
}

ModelOption option::rope_interleave() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            model.latent_attention.value().interleaved = settings.flag("rope_interleave", false);
          },
          [](const DecoderConfig& model, nlohmann::json& settings) {
            settings["rope_interleave"] = model.latent_attention.value().interleaved;
          }};
}

void apply_latent_keys(const Config& job, bool keeps_sizes, DecoderConfig& model) {
  const auto& keys = job.model;
  const auto choose = [&](const char* key, int64_t value, int64_t& size, int64_t suitable) {
    if (job.given.contains(key) || !keeps_sizes) size = job.given.contains(key) ? value : suitable;
  };
  // As in DeepSeek's models, a third of a head rotates, and a value is as wide as the rest.
  LatentAttention& sizes = model.latent_attention.value();
  choose("model.query_rank", keys.query_rank, sizes.query_rank, 0);
  choose("model.kv_rank", keys.kv_rank, sizes.key_value_rank, std::max<int64_t>(model.dim / 4, 1));
  choose("model.head_dim", keys.head_dim, model.head_dim, std::max<int64_t>(3 * model.dim / (2 * model.heads), 3));
  choose("model.rope_dim", keys.rope_dim, sizes.rope_dim, 2 * std::max<int64_t>(model.head_dim / 6, 1));
  choose("model.value_dim", keys.value_dim, sizes.value_dim, model.head_dim - sizes.rope_dim);
  if (sizes.rope_dim % 2 != 0 || sizes.rope_dim > model.head_dim) {
    throw UsageError(
        "model.rope_dim must be even, because RoPE rotates pairs, and at most model.head_dim = {}, but is {}",
        model.head_dim, sizes.rope_dim);
  }
  if (sizes.value_dim == 0) {
    throw UsageError("model.value_dim defaults to model.head_dim - model.rope_dim, which is {0} - {0} = 0; set it",
                     model.head_dim);
  }
}

}  // namespace braid::train
