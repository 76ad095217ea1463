#include <braid/base/choices.h>
#include <braid/models/llama.h>
#include <braid/train/hugging_face.h>
#include <braid/train/model.h>

#include <fmt/ranges.h>

#include <array>

namespace braid::train {
namespace {

struct Flavour {
  std::string_view name;
  LlamaConfig shape;
};

// clang-format off
constexpr std::array kFlavours = {
  Flavour{"tiny",  {.vocab_size = 256,  .dim = 128, .layers = 4, .heads = 4,  .ffn_dim = 384}},
  Flavour{"debug", {.vocab_size = 2048, .dim = 256, .layers = 8, .heads = 16, .ffn_dim = 768}},
  Flavour{"small", {.vocab_size = 8192, .dim = 512, .layers = 8, .heads = 8,  .kv_heads = 4, .ffn_dim = 1536}},
  Flavour{"135M",  {.vocab_size = 49152, .dim = 576, .layers = 30, .heads = 9, .kv_heads = 3, .ffn_dim = 1536,
                    .rope_theta = 100000, .tied_head = true}},
  Flavour{"1B",    {.vocab_size = 128256, .dim = 2048, .layers = 16, .heads = 32, .kv_heads = 8, .ffn_dim = 8192,
                    .rope_scaling = RopeScaling{.factor = 32}, .tied_head = true}},
  Flavour{"8B",    {.vocab_size = 128256, .dim = 4096, .layers = 32, .heads = 32, .kv_heads = 8, .ffn_dim = 14336,
                    .rope_scaling = RopeScaling{}}},
  Flavour{"70B",   {.vocab_size = 128256, .dim = 8192, .layers = 80, .heads = 64, .kv_heads = 8, .ffn_dim = 28672,
                    .rope_scaling = RopeScaling{}}},
};
// clang-format on

LlamaConfig shape_from_keys(const Config& config) {
  const auto& model = config.model;
  LlamaConfig shape{.vocab_size = 256, .ffn_dim = 3 * model.dim};
  if (!model.flavour.empty()) {
    shape = kFlavours.at(detail::choose("model.flavour", model.flavour, flavour_names())).shape;
  } else if (model.dim == 0 || model.layers == 0 || model.heads == 0) {
    throw UsageError(
        "the job needs a model: set model.path, or model.flavour ({}), or all of model.dim, model.layers "
        "and model.heads",
        fmt::join(flavour_names(), ", "));
  }
  const auto change = [&](const char* key, auto& dimension, auto value) {
    if (config.given.contains(key)) dimension = value;
  };
  change("model.vocabulary", shape.vocab_size, model.vocabulary);
  change("model.dim", shape.dim, model.dim);
  change("model.layers", shape.layers, model.layers);
  change("model.heads", shape.heads, model.heads);
  change("model.kv_heads", shape.kv_heads, model.kv_heads);
  change("model.head_dim", shape.head_dim, model.head_dim);
  change("model.ffn", shape.ffn_dim, model.ffn);
  change("model.rope_theta", shape.rope_theta, model.rope_theta);
  change("model.norm_eps", shape.norm_eps, model.norm_eps);
  change("model.tie_embeddings", shape.tied_head, model.tie_embeddings);
  return shape.resolved();
}

LlamaConfig shape_from_folder(const Config& config) {
  for (const std::string& key : config.given) {
    if (!key.starts_with("model.") || key == "model.path") continue;
    throw UsageError("{} cannot be set with model.path, whose config.json gives the shape; remove one of them", key);
  }
  return read_llama_config(config.model.path);
}

double count_parameters(const LlamaConfig& shape) {
  const int64_t block = (2 * (shape.heads + shape.kv_heads) * shape.head_dim) + (3 * shape.ffn_dim) + 2;
  const int64_t rows = (shape.layers * block) + ((shape.tied_head ? 1 : 2) * shape.vocab_size) + 1;
  return static_cast<double>(rows) * static_cast<double>(shape.dim);
}

}  // namespace

std::vector<std::string> flavour_names() {
  std::vector<std::string> names;
  for (const Flavour& flavour : kFlavours) names.emplace_back(flavour.name);
  return names;
}

Model make_model(const Config& config) {
  const Config::Path& folder = config.model.path;
  LlamaConfig shape = folder.empty() ? shape_from_keys(config) : shape_from_folder(config);
  shape.seq_len = config.training.seq_len;

  Model model{
      .description = fmt::format("Llama of {} layers, dim {}, {} heads, {} KV heads, FFN {}, vocabulary {}",
                                 shape.layers, shape.dim, shape.heads, shape.kv_heads, shape.ffn_dim, shape.vocab_size),
      .vocabulary = shape.vocab_size,
      .parameter_count = count_parameters(shape),
      .block_prefix = "layers.",
      .layers = [shape] { return llama_layers(shape); },
      .module = [shape] { return Layer::Body(std::make_shared<Llama>(shape)); }};
  if (!folder.empty()) model.weights = [folder, shape] { return read_llama_weights(folder, shape); };
  return model;
}

}  // namespace braid::train
