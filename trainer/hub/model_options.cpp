#include "hub/model_options.h"

#include <braid/error.h>

#include <algorithm>
#include <cmath>

namespace braid::train::option {
namespace {

using nlohmann::json;

constexpr int64_t kLongestWindow = int64_t{1} << 31;

double positive_number(const JsonSettings& settings, const char* name) {
  const double value = settings.number(name);
  if (!(value > 0)) settings.refuse(name, "a positive number");
  return value;
}

/// Reads a list that has one of two values for each block, and returns which blocks have `yes`.
std::vector<bool> read_blocks(const JsonSettings& settings, const char* name, const DecoderConfig& model,
                              const json& yes, const json& no) {
  const json list = settings.get(name, nullptr);
  const auto is_known = [&](const json& entry) { return entry == yes || entry == no; };
  if (!list.is_array() || std::ssize(list) < model.layers || !std::ranges::all_of(list, is_known))
    settings.refuse(name, fmt::format("a list of {} or {} for each of {} layers", yes.dump(), no.dump(), model.layers));
  std::vector<bool> blocks;
  for (int64_t i = 0; i < model.layers; ++i) blocks.push_back(list[i] == yes);
  return blocks;
}

json blocks_as_list(const std::vector<bool>& blocks, const json& yes, const json& no) {
  json list = json::array();
  for (const bool has : blocks) list.push_back(has ? yes : no);
  return list;
}

void read_window(const JsonSettings& settings, DecoderConfig& model) {
  model.sliding_window = settings.size("sliding_window", 0, kLongestWindow);
}

void write_layer_types(const DecoderConfig& model, json& settings) {
  settings["layer_types"] = blocks_as_list(model.sliding_blocks, "sliding_attention", "full_attention");
}

void read_layer_types(const JsonSettings& settings, DecoderConfig& model) {
  if (!settings.has("layer_types")) return;
  model.sliding_blocks = read_blocks(settings, "layer_types", model, "sliding_attention", "full_attention");
  if (model.sliding_window == 0 && model.has_sliding_block())
    throw UsageError("layer_types has sliding_attention, but the model has no sliding_window, or does not use it");
}

}  // namespace

ModelOption number(const char* name, double DecoderConfig::* member) {
  return {[=](const JsonSettings& settings, DecoderConfig& model) {
            if (settings.has(name)) model.*member = positive_number(settings, name);
          },
          [=](const DecoderConfig& model, json& settings) {
            settings[name] = model.*member > 0 ? json(model.*member) : json();
          }};
}

ModelOption ignored(const char* name) {
  return {[=](const JsonSettings& settings, DecoderConfig& /*model*/) {
            if (settings.has(name)) settings.without_effect.emplace_back(name);
          },
          [=](const DecoderConfig& /*model*/, json& settings) { settings[name] = nullptr; }};
}

ModelOption copy_of_context(const char* name) {
  return {[=](const JsonSettings& settings, DecoderConfig& /*model*/) { settings.has(name); },
          [=](const DecoderConfig& model, json& settings) { settings[name] = model.max_positions; }};
}

ModelOption derived_head_dim() {
  return {
      [](const JsonSettings& settings, DecoderConfig& model) { settings.require("head_dim", model.dim / model.heads); },
      [](const DecoderConfig& /*model*/, json& /*settings*/) {}};
}

ModelOption activation(const char* name) {
  return {[=](const JsonSettings& settings, DecoderConfig& model) {
            if (!settings.has(name)) return;
            const json value = settings.get(name, nullptr);
            const bool is_silu = value == "silu" || value == "swish";
            if (!is_silu && value != "gelu_pytorch_tanh" && value != "gelu_new" && value != "gelu_fast")
              settings.refuse(name, R"("silu" or "gelu_pytorch_tanh" for braid)");
            model.family.activation = is_silu ? Family::Activation::SwiGlu : Family::Activation::GeGlu;
          },
          [=](const DecoderConfig& model, json& settings) {
            settings[name] = model.family.activation == Family::Activation::SwiGlu ? "silu" : "gelu_pytorch_tanh";
          }};
}

ModelOption attention_bias() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            model.family.qkv_bias = model.family.attention_output_bias = settings.flag("attention_bias", false);
          },
          [](const DecoderConfig& model, json& settings) { settings["attention_bias"] = model.family.qkv_bias; }};
}

ModelOption mlp_bias() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            model.family.mlp_bias = settings.flag("mlp_bias", false);
          },
          [](const DecoderConfig& model, json& settings) { settings["mlp_bias"] = model.family.mlp_bias; }};
}

ModelOption attention_multiplier() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            model.attention_scale = positive_number(settings, "attention_multiplier");
          },
          [](const DecoderConfig& model, json& settings) {
            settings["attention_multiplier"] =
                model.attention_scale.value_or(1 / std::sqrt(static_cast<double>(model.head_dim)));
          }};
}

ModelOption query_pre_attn_scalar() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            model.attention_scale = 1 / std::sqrt(static_cast<double>(settings.size("query_pre_attn_scalar")));
          },
          [](const DecoderConfig& model, json& settings) {
            const std::optional<double> scale = model.attention_scale;
            settings["query_pre_attn_scalar"] = scale ? std::llround(1 / (*scale * *scale)) : model.head_dim;
          }};
}

ModelOption sliding_window() {
  return {read_window, [](const DecoderConfig& model, json& settings) {
            settings["sliding_window"] = model.sliding_window > 0 ? json(model.sliding_window) : json();
          }};
}

ModelOption switched_window() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            read_window(settings, model);
            if (!settings.flag("use_sliding_window", false)) model.sliding_window = 0;
          },
          [](const DecoderConfig& model, json& settings) {
            settings["use_sliding_window"] = model.has_sliding_block();
            settings["sliding_window"] = model.has_sliding_block() ? json(model.sliding_window) : json();
          }};
}

ModelOption optional_layer_types() {
  return {read_layer_types, [](const DecoderConfig& model, json& settings) {
            if (model.sliding_window > 0 && std::ranges::count(model.sliding_blocks, false) > 0)
              write_layer_types(model, settings);
          }};
}

ModelOption layer_types() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            read_window(settings, model);
            read_layer_types(settings, model);
          },
          [](const DecoderConfig& model, json& settings) {
            write_layer_types(model, settings);
            // transformers needs a window for some families even if no block slides.
            if (model.has_sliding_block()) settings["sliding_window"] = model.sliding_window;
          }};
}

ModelOption max_window_layers() {
  return {
      [](const JsonSettings& settings, DecoderConfig& model) {
        const bool slides = settings.flag("use_sliding_window", false) && settings.has("sliding_window");
        const double first = settings.number("max_window_layers");
        for (int64_t i = 0; i < model.layers; ++i)
          model.sliding_blocks.push_back(slides && static_cast<double>(i) >= first);
        if (!slides) read_layer_types(settings, model);
      },
      [](const DecoderConfig& model, json& settings) { settings["use_sliding_window"] = model.has_sliding_block(); }};
}

ModelOption sliding_window_pattern() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            int64_t& interval = model.family.full_attention_interval;
            interval = settings.size("sliding_window_pattern", settings.size("_sliding_window_pattern", interval));
          },
          // transformers before 4.53 has no layer_types.
          [](const DecoderConfig& model, json& settings) {
            settings["sliding_window_pattern"] = model.family.full_attention_interval;
          }};
}

ModelOption no_rope_layers() {
  return {[](const JsonSettings& settings, DecoderConfig& model) {
            const int64_t interval = settings.size("no_rope_layer_interval", model.family.no_rope_interval);
            for (int64_t count = 1; count <= model.layers; ++count) model.rope_blocks.push_back(count % interval != 0);
            // In spite of its name, the list has 1 for a block with RoPE.
            if (settings.has("no_rope_layers"))
              model.rope_blocks = read_blocks(settings, "no_rope_layers", model, 1, 0);
            const bool slides = settings.flag("use_sliding_window", false) && settings.has("sliding_window");
            for (const bool has_rope : model.rope_blocks) model.sliding_blocks.push_back(slides && !has_rope);
          },
          [](const DecoderConfig& model, json& settings) {
            settings["no_rope_layers"] = blocks_as_list(model.rope_blocks, 1, 0);
            settings["use_sliding_window"] = model.has_sliding_block();
          }};
}

}  // namespace braid::train::option
