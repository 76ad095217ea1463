#include "config/torchtitan_models.h"

#include <array>

namespace braid::train {
namespace torchtitan_table {

using Shape = std::array<int64_t, 4>;  // The width, the layers, the heads and the vocabulary.

TorchtitanFlavor flavor_of(std::string name, const Shape& shape, std::vector<std::pair<std::string, int64_t>> sizes) {
  sizes.insert(sizes.end(), {{"dim", shape[0]}, {"layers", shape[1]}, {"heads", shape[2]}, {"vocabulary", shape[3]}});
  return {std::move(name), std::move(sizes)};
}

std::vector<TorchtitanFlavor> llama_flavors(TorchtitanVersion version) {
  const auto llama = [version](const char* name, const Shape& shape, int64_t kv_heads, int64_t ffn) {
    TorchtitanFlavor flavor = flavor_of(name, shape, {{"kv_heads", kv_heads}, {"ffn", ffn}});
    // Since version 0.2, every flavour has Llama 3.1's scaling.
    if (version == TorchtitanVersion::V02) flavor.settings = {{"rope_scaling", "llama3"}};
    return flavor;
  };
  return {llama("debugmodel", {256, version == TorchtitanVersion::May2024 ? 2 : 6, 16, 2048}, 16, 768),
          llama("8B", {4096, 32, 32, 128256}, 8, 14336), llama("70B", {8192, 80, 64, 128256}, 8, 28672),
          llama("405B", {16384, 126, 128, 128256}, 8, 53248)};
}

std::vector<TorchtitanFlavor> qwen3_flavors() {
  constexpr int64_t kWords = 151936;
  const auto dense = [](const char* name, const Shape& shape, int64_t ffn, bool tied) {
    TorchtitanFlavor flavor = flavor_of(name, shape, {{"kv_heads", 8}, {"head_dim", 128}, {"ffn", ffn}});
    flavor.settings = {{"architecture", "qwen3"},
                       {"rope_theta", "1e6"},
                       {"norm_eps", "1e-6"},
                       {"tie_embeddings", tied ? "true" : "false"}};
    return flavor;
  };
  // braid's flavour brings the router, which normalises the chosen scores. torchtitan has no balance loss.
  const auto routed = [](const char* name, const Shape& shape, int64_t kv_heads, int64_t experts, int64_t ffn,
                         const char* theta) {
    TorchtitanFlavor flavor = flavor_of(
        name, shape,
        {{"kv_heads", kv_heads}, {"head_dim", 128}, {"experts", experts}, {"active_experts", 8}, {"expert_ffn", ffn}});
    flavor.settings = {{"flavour", "qwen3-30B-A3B"}, {"rope_theta", theta}, {"balance_loss", "0"}};
    flavor.has_experts = true;
    return flavor;
  };
  return {dense("debugmodel", {256, 8, 16, 2048}, 3072, true),
          dense("0.6B", {1024, 28, 16, kWords}, 3072, true),
          dense("1.7B", {2048, 28, 16, kWords}, 6144, true),
          dense("4B", {2560, 36, 32, kWords}, 9728, true),
          dense("8B", {4096, 36, 32, kWords}, 12288, false),
          dense("14B", {5120, 40, 40, kWords}, 17408, false),
          dense("32B", {5120, 64, 64, kWords}, 25600, false),
          routed("debugmodel_moe", {256, 8, 16, 2048}, 8, 64, 768, "1e6"),
          routed("30B-A3B", {2048, 48, 32, kWords}, 4, 128, 768, "1e6"),
          routed("235B-A22B", {4096, 94, 64, kWords}, 4, 128, 1536, "5e6")};
}

std::vector<TorchtitanFlavor> deepseek_flavors(int64_t seq_len) {
  // What a flavour does not list, such as the sizes of a head and YaRN's settings, is as in braid's deepseek-v3.
  constexpr std::array kKeys = {"ffn",        "dense_layers",  "experts",       "active_experts", "shared_experts",
                                "expert_ffn", "expert_groups", "active_groups", "query_rank"};
  const auto deepseek = [&](const std::string& name, const Shape& shape,
                            const std::array<int64_t, kKeys.size()>& sizes) {
    TorchtitanFlavor flavor = flavor_of(name, shape, {});
    for (size_t i = 0; i < kKeys.size(); ++i) flavor.sizes.emplace_back(kKeys.at(i), sizes.at(i));
    flavor.settings = {
        {"flavour", "deepseek-v3"}, {"norm_eps", "1e-5"}, {"balance_loss", "0"}, {"bias_update_rate", "1e-3"}};
    constexpr int64_t kUnscaledLength = 4096;
    if (seq_len <= kUnscaledLength) flavor.settings.emplace_back("rope_scaling", "none");
    flavor.has_experts = true;
    flavor.masks_documents = name != "debugmodel";
    flavor.has_foreign_router = name != "671B";
    return flavor;
  };
  return {deepseek("debugmodel", {256, 6, 16, 2048}, {1024, 1, 8, 3, 2, 256, 1, 1, 0}),
          deepseek("debugmodel_flex_attn", {256, 6, 16, 2048}, {1024, 1, 8, 3, 2, 256, 1, 1, 0}),
          deepseek("16B", {2048, 27, 16, 102400}, {10944, 1, 64, 6, 2, 1408, 1, 1, 0}),
          deepseek("236B", {5120, 60, 128, 102400}, {12288, 1, 160, 6, 2, 1536, 8, 3, 1536}),
          deepseek("671B", {7168, 61, 128, 129280}, {18432, 3, 256, 8, 1, 2048, 8, 4, 1536})};
}

}  // namespace torchtitan_table

std::vector<std::string> torchtitan_model_names() { return {"llama3", "llama", "qwen3", "deepseek_v3"}; }

std::vector<TorchtitanFlavor> torchtitan_flavors(const std::string& model, TorchtitanVersion version, int64_t seq_len) {
  if (model == "qwen3") return torchtitan_table::qwen3_flavors();
  if (model == "deepseek_v3") return torchtitan_table::deepseek_flavors(seq_len);
  return torchtitan_table::llama_flavors(version);
}

}  // namespace braid::train
