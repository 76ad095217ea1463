#include "hub/expert_settings.h"

#include <braid/error.h>

#include "support/counted.h"

#include <algorithm>

namespace braid::train {
namespace {

using nlohmann::json;

constexpr int64_t kMostExperts = 1 << 16;

/// What an error calls the members of `Routing`.
struct RoutingNames {
  const char* active = "num_experts_per_tok";
  const char* groups = "n_group";
  const char* active_groups = "topk_group";
};

void check_choices(const Routing& routing, const RoutingNames& names) {
  if (routing.active > routing.experts) {
    throw UsageError("{} is {}, but the model has only {}; lower it", names.active, routing.active,
                     detail::counted(routing.experts, "expert"));
  }
  if (!routing.has_bias) return;
  // A group's score is the sum of its two best.
  if (routing.experts % routing.groups != 0 || routing.experts / routing.groups < 2) {
    throw UsageError("{} must divide the {} experts into equal groups of at least 2, but is {}", names.groups,
                     routing.experts, routing.groups);
  }
  if (routing.active_groups > routing.groups) {
    throw UsageError("{} is {}, but {} is only {}; lower it", names.active_groups, routing.active_groups, names.groups,
                     routing.groups);
  }
  if (const int64_t within = routing.experts / routing.groups * routing.active_groups; routing.active > within) {
    throw UsageError("{} is {}, but {} = {} leaves a token only {} experts; lower the one, or raise the other",
                     names.active, routing.active, names.active_groups, routing.active_groups, within);
  }
}

double non_negative(const JsonSettings& settings, const char* name) {
  const double value = settings.number(name, 0);
  if (!(value >= 0)) settings.refuse(name, "a number of at least 0");
  return value;
}

/// An option for `DecoderConfig::experts`. A model without a routed block has none, and keeps its settings as they are.
ModelOption of_experts(std::function<void(const JsonSettings&, const DecoderConfig&, ExpertsConfig&)> read,
                       std::function<void(const ExpertsConfig&, json&)> write) {
  return {[read = std::move(read)](const JsonSettings& settings, DecoderConfig& model) {
            read(settings, model, model.experts ? *model.experts : model.experts.emplace());
          },
          [write = std::move(write)](const DecoderConfig& model, json& settings) {
            if (model.experts) write(*model.experts, settings);
          }};
}

/// An option for the settings that every router has, and for those of `read` and `write`.
ModelOption of_router(void (*read)(const JsonSettings&, Routing&), void (*write)(const Routing&, json&),
                      std::vector<std::string> keys = {}) {
  ModelOption router = of_experts(
      [=](const JsonSettings& settings, const DecoderConfig& /*model*/, ExpertsConfig& experts) {
        experts.routing.active = settings.size("num_experts_per_tok");
        experts.routing.balance_loss = non_negative(settings, kBalanceLoss);
        settings.has("output_router_logits");  // transformers adds the balance loss only with this, and braid always.
        read(settings, experts.routing);
        check_choices(experts.routing, {});
      },
      [=](const ExpertsConfig& experts, json& settings) {
        settings["num_experts_per_tok"] = experts.routing.active;
        write(experts.routing, settings);
      });
  router.keys = std::move(keys);
  router.keys.insert(router.keys.end(), {"model.active_experts", "model.balance_loss"});
  return router;
}

ModelOption as_shape(ModelOption option, std::vector<std::string> keys) {
  option.is_shape = true;
  option.keys = std::move(keys);
  return option;
}

int64_t leading_dense_blocks(const ExpertsConfig& experts) {
  return std::ranges::find(experts.routed_blocks, true) - experts.routed_blocks.begin();
}

std::vector<bool> routed_from(int64_t first, int64_t layers) {
  std::vector<bool> blocks;
  for (int64_t i = 0; i < layers; ++i) blocks.push_back(i >= first);
  return blocks;
}

}  // namespace

namespace option {

ModelOption experts(const char* count, const char* alias, const char* width) {
  ModelOption sizes = of_experts(
      [=](const JsonSettings& settings, const DecoderConfig& model, ExpertsConfig& experts) {
        settings.has(count);
        experts.routing.experts = settings.size(settings.has(alias) ? alias : count, {}, kMostExperts);
        experts.ffn_dim = width != nullptr ? settings.size(width) : model.ffn_dim;
      },
      [=](const ExpertsConfig& experts, json& settings) {
        settings[count] = experts.routing.experts;
        if (width != nullptr) settings[width] = experts.ffn_dim;
      });
  sizes.alias = alias;
  return as_shape(std::move(sizes), {"model.experts", "model.expert_ffn"});
}

ModelOption mixtral_router() {
  return of_router(
      [](const JsonSettings& settings, Routing& routing) {
        routing.jitter = non_negative(settings, "router_jitter_noise");
        if (routing.jitter >= 1) settings.refuse("router_jitter_noise", "below 1");
      },
      [](const Routing& routing, json& settings) { settings["router_jitter_noise"] = routing.jitter; });
}

ModelOption softmax_router() {
  return of_router([](const JsonSettings& settings,
                      Routing& routing) { routing.normalize = settings.flag("norm_topk_prob", false); },
                   [](const Routing& routing, json& settings) { settings["norm_topk_prob"] = routing.normalize; });
}

ModelOption sigmoid_router() {
  return of_router(
      [](const JsonSettings& settings, Routing& routing) {
        routing.scores = Routing::Scores::Sigmoid;
        routing.has_bias = true;
        routing.normalize = settings.flag("norm_topk_prob", false);
        routing.groups = settings.size("n_group");
        routing.active_groups = settings.size("topk_group");
        routing.scale = settings.number("routed_scaling_factor");
        if (!(routing.scale > 0)) settings.refuse("routed_scaling_factor", "a positive number");
        if (settings.number("aux_loss_alpha", 0) != 0 && routing.balance_loss == 0)
          settings.without_effect.emplace_back(
              "aux_loss_alpha (as in transformers; model.balance_loss adds such a loss)");
      },
      [](const Routing& routing, json& settings) {
        settings.update({{"norm_topk_prob", routing.normalize},
                         {"n_group", routing.groups},
                         {"topk_group", routing.active_groups},
                         {"routed_scaling_factor", routing.scale}});
      },
      {"model.expert_groups", "model.active_groups", "model.bias_update_rate"});
}

ModelOption sparse_blocks() {
  return as_shape(
      of_experts(
          [](const JsonSettings& settings, const DecoderConfig& model, ExpertsConfig& experts) {
            const int64_t step = settings.size("decoder_sparse_step", 1);
            const json dense = settings.get("mlp_only_layers", json::array());
            if (!dense.is_array() || !std::ranges::all_of(dense, &json::is_number_integer))
              settings.refuse("mlp_only_layers", "a list of the layers' indices");
            for (int64_t i = 0; i < model.layers; ++i)
              experts.routed_blocks.push_back((i + 1) % step == 0 && std::ranges::count(dense, json(i)) == 0);
          },
          [](const ExpertsConfig& experts, json& settings) {
            settings["decoder_sparse_step"] = 1;
            json& dense = settings["mlp_only_layers"] = json::array();
            for (size_t i = 0; i < experts.routed_blocks.size(); ++i) {
              if (!experts.routed_blocks[i]) dense.push_back(i);
            }
          }),
      {"model.dense_layers"});
}

ModelOption shared_experts() {
  return as_shape(of_experts(
                      [](const JsonSettings& settings, const DecoderConfig& model, ExpertsConfig& experts) {
                        experts.shared_ffn_dim = settings.count("n_shared_experts") * experts.ffn_dim;
                        experts.routed_blocks = routed_from(settings.count("first_k_dense_replace"), model.layers);
                      },
                      [](const ExpertsConfig& experts, json& settings) {
                        settings["n_shared_experts"] = experts.shared_ffn_dim / experts.ffn_dim;
                        settings["first_k_dense_replace"] = leading_dense_blocks(experts);
                      }),
                  {"model.shared_experts", "model.dense_layers"});
}

}  // namespace option

std::vector<std::string> apply_expert_keys(const Config& job, bool keeps_sizes, DecoderConfig& model) {
  constexpr int64_t kUsualExperts = 8;
  constexpr int64_t kUsualActive = 2;
  const auto& keys = job.model;
  const auto key_or = [&](const char* key, int64_t value, int64_t own, int64_t suitable) {
    return job.given.contains(key) ? value : keeps_sizes ? own : suitable;
  };
  ExpertsConfig& experts = model.experts.value();
  Routing& routing = experts.routing;
  routing.experts = key_or("model.experts", keys.experts, routing.experts, kUsualExperts);
  routing.active =
      key_or("model.active_experts", keys.active_experts, routing.active, std::min(kUsualActive, routing.experts));
  routing.groups = key_or("model.expert_groups", keys.expert_groups, routing.groups, 1);
  routing.active_groups = job.given.contains("model.active_groups") ? keys.active_groups : (routing.groups + 1) / 2;
  check_choices(routing, {"model.active_experts", "model.expert_groups", "model.active_groups"});

  // The options list the routed blocks only for a family that may have dense ones, and with them a second width.
  const bool has_one_width = experts.routed_blocks.empty();
  const int64_t shared = experts.shared_ffn_dim / experts.ffn_dim;
  experts.ffn_dim = key_or("model.expert_ffn", keys.expert_ffn, experts.ffn_dim,
                           has_one_width ? model.ffn_dim : std::max<int64_t>(model.ffn_dim / routing.active, 1));
  experts.shared_ffn_dim = key_or("model.shared_experts", keys.shared_experts, shared, shared) * experts.ffn_dim;
  const int64_t own_dense = std::min(leading_dense_blocks(experts), model.layers - 1);
  const int64_t dense = key_or("model.dense_layers", keys.dense_layers, own_dense, std::min<int64_t>(own_dense, 1));
  if (dense >= model.layers) {
    throw UsageError("model.dense_layers is {}, which leaves none of the {} layers with experts; lower it", dense,
                     model.layers);
  }
  experts.routed_blocks = routed_from(dense, model.layers);

  const bool ignores_ffn = dense == 0 && (job.given.contains("model.expert_ffn") || (keeps_sizes && !has_one_width));
  const bool says_so = ignores_ffn && job.given.contains("model.ffn") && model.ffn_dim != experts.ffn_dim;
  if (has_one_width) model.ffn_dim = experts.ffn_dim;
  if (!says_so) return {};
  return {"model.ffn has no effect, since every layer has experts, whose width is model.expert_ffn"};
}

std::string describe_experts(const ExpertsConfig& experts) {
  const int64_t shared = experts.shared_ffn_dim / experts.ffn_dim;
  const int64_t routed = std::ranges::count(experts.routed_blocks, true);
  return fmt::format("{} of FFN {} ({} active{}){}", detail::counted(experts.routing.experts, "expert"),
                     experts.ffn_dim, experts.routing.active, shared > 0 ? fmt::format(", and {} shared", shared) : "",
                     routed < std::ssize(experts.routed_blocks) ? " in " + detail::counted(routed, "layer") : "");
}

}  // namespace braid::train
