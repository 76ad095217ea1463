#include <braid/comm/gpus.h>
#include <braid/nn/device.h>
#include <braid/nn/dropout.h>
#include <braid/ops/adamw.h>
#include <braid/ops/allocator.h>
#include <braid/ops/ops.h>

#include "hub/adapters.h"
#include "plan/machine.h"
#include "support/cores.h"
#include "support/memory.h"
#include "support/network.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <chrono>

namespace braid::train {
namespace {

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The line through two measurements, with no negative part.
Pace pace_through(double few, double few_seconds, double many, double many_seconds) {
  const double fixed = many > few ? ((few_seconds * many) - (many_seconds * few)) / (many - few) : 0;
  const double kept = std::clamp(fixed, 0.0, std::min(few_seconds, many_seconds) * 0.99);
  return {kept, (many_seconds - kept) / many};
}

/// Takes measurements on all ranks of a group at once, since ranks slow each other down.
class Bench {
 public:
  Bench(Group group, const Config& config)
      : group_(std::move(group)),
        options_(at::dtype(config.dtype() == "float32" ? at::kFloat : at::kBFloat16).device(group_.device())) {}

  /// Of the slowest rank, since the others wait for it.
  double seconds(const std::function<void()>& work) const {
    const auto finish = [this] { at::zeros({}, options_).item<float>(); };
    finish();
    const auto start = std::chrono::steady_clock::now();
    work();
    finish();
    const at::Tensor taken =
        at::scalar_tensor(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), at::kDouble);
    group_.all_reduce(taken, Reduce::Max).wait();
    return taken.item<double>();
  }

  double typical_seconds(const std::function<void()>& work) const {
    std::vector<double> times(7);
    for (double& time : times) time = seconds(work);
    return median_of(times);
  }

  void measure_rates(Machine& machine) const {
    const at::NoGradGuard no_grad;
    const int64_t side = group_.device().is_cpu() ? 512 : 4096;
    const auto cube = static_cast<double>(side * side * side);
    const at::Tensor square = at::ones({side, side}, options_);
    machine.product_flops = 2 * cube / typical_seconds([&] { ops::linear(square, square); });
    const at::Tensor heads = square.view({1, side, -1, 64});
    machine.attention_flops = 2 * cube / typical_seconds([&] { ops::attention(heads, heads, heads); });
    const Tensors state = at::ones({4, 8 * side * side}, options_.dtype(at::kFloat)).unbind();
    machine.memory_bytes = 7 * static_cast<double>(state[0].nbytes()) /
                           typical_seconds([&] { ops::adamw(state[0], state[1], state[2], state[3], {}); });
  }

  Pace measure_link(const Group& link) const {
    constexpr double kFew = 1 << 10;
    constexpr double kMany = 1 << 22;
    const auto all_reduce = [&](double bytes) {
      const at::Tensor floats = at::zeros({static_cast<int64_t>(bytes) / 4}, options_.dtype(at::kFloat));
      return typical_seconds([&] { link.all_reduce(floats).wait(); });
    };
    const double sent = 2.0 * std::max(link.size() - 1, 1) / link.size();
    const double few_seconds = all_reduce(kFew);
    return pace_through(sent * kFew, few_seconds, sent * kMany, all_reduce(kMany));
  }

  /// `layers` are several of one kind where the model has them, so that their weights are not in the nearest cache.
  Machine::Timing time_layers(const Layers& layers, bool take_tokens, const Model& model, const Config& config) const {
    constexpr int64_t kManyTokens = 1024;
    constexpr double kSeconds = 1;
    to_device(layers, group_.device());
    for (const Parameter& parameter : parameters(layers)) {
      parameter.fill([](const at::Tensor& box) { box.normal_(0, 0.02); });
      parameter.tensor().set_data(parameter.tensor().variable_data().to(options_));
    }
    const int64_t length = config.training.seq_len;
    const std::array<int64_t, 2> samples = {1,
                                            std::clamp<int64_t>(kManyTokens / length, 1, config.training.global_batch)};
    std::array<std::vector<double>, 2> forwards;
    std::array<std::vector<double>, 2> backwards;
    for (double spent = 0; spent < kSeconds || forwards[1].size() < 3;) {
      for (size_t i = 0; i < samples.size(); ++i) {
        const at::Tensor tokens = at::randint(model.vocabulary, {samples[i], length}, options_.dtype(at::kLong));
        const at::Tensor input =
            take_tokens ? tokens : at::randn({samples[i], length, model.decoder.dim}, options_).requires_grad_();
        NamedTensors named = {{kSampleKeys, sample_keys(0, 0, samples[i]).to(group_.device())}, {kTargets, tokens}};
        at::Tensor output;
        spent += forwards[i].emplace_back(seconds([&] {
          const Tensors outputs = forward(layers, {input}, named);
          output = outputs.empty() ? named.at(kAddedLoss) : outputs[0];
        }));
        const at::Tensor gradient = at::ones_like(output);
        spent += backwards[i].emplace_back(seconds([&] {
          if (output.requires_grad()) output.backward(gradient);
        }));
      }
    }
    const auto pace = [&](const std::array<std::vector<double>, 2>& times) {
      const auto count = static_cast<double>(layers.size());
      return pace_through(static_cast<double>(length), median_of(times[0]) / count,
                          static_cast<double>(samples[1] * length), median_of(times[1]) / count);
    };
    return {pace(forwards), pace(backwards)};
  }

 private:
  Group group_;
  at::TensorOptions options_;
};

void time_parts(Machine& machine, const Bench& bench, const Model& model, const Config& config) {
  // Larger layers are all matrix products, at the rate that is known.
  constexpr double kLongestForward = 0.6;
  constexpr double kMostParameters = 4e7;
  constexpr double kParametersBeyondCache = 2e6;
  const std::vector<PartCost> costs = layer_costs(model, config);
  for (size_t kind = 0; kind < costs.size(); ++kind) {
    const LayerCost& cost = costs[kind];
    const bool is_embedding = kind == 0;
    const double flops = static_cast<double>(std::max<int64_t>(config.training.seq_len, 1024)) *
                         (cost.product_flops + cost.attention_flops);
    // A norm takes too little of a step to be worth a second of timing.
    if (flops == 0 && !is_embedding) continue;
    if (flops > kLongestForward * machine.product_flops || cost.parameters > kMostParameters) continue;
    Layers layers;
    const FinestLayers finest = finest_layers(model, model.layers(DecoderOutput::Loss));
    Layers parts;
    for (const auto& part : finest) parts.push_back(part.first);
    with_adapters(parts, model, config);
    for (const auto& [layer, own_kind] : finest) {
      const double held = static_cast<double>(layers.size()) * cost.parameters;
      if (own_kind == kind && layers.size() < 4 && held < kParametersBeyondCache) layers.push_back(layer);
    }
    machine.timings[kind] = bench.time_layers(layers, is_embedding, model, config);
  }
}

}  // namespace

Machine measure_machine(const Model& model, const Config& config, const Group& world) {
  constexpr int64_t kMostRanksOfAHost = 512;
  constexpr int64_t kRanksOfAUsualHost = 8;
  const int64_t ranks = config.parallel.auto_ranks;
  const auto names = world.all_gather_text(detail::host_name());
  const Group host =
      world.split(static_cast<int>(std::ranges::find(names, names[world.rank()]) - names.begin()), "host");
  const bool one_host = host.size() == world.size();

  Machine machine{.name = one_host ? "this host" : "these hosts"};
  const int64_t places = config.on_gpus() ? gpu_count() : detail::usable_cores();
  machine.ranks_per_host = one_host ? ranks : host.size();
  machine.memory = config.on_gpus() ? kUsableShareOfAGpu * config.gpus.memory
                                    : detail::available_bytes() / static_cast<double>(machine.ranks_per_host);
  if (one_host && ranks > kMostRanksOfAHost) {
    machine.name = "a cluster with the speed and the links of this host";
    machine.ranks_per_host = kRanksOfAUsualHost;
    if (!config.on_gpus()) machine.memory = detail::available_bytes() / kRanksOfAUsualHost;
  } else if (one_host && ranks > places) {
    machine.ranks_at_once = places;
  }

  const bool idle = one_host && world.rank() >= places;
  const Group active = world.split(idle ? 1 : 0, "measuring");
  if (!idle) {
    const Bench bench(active, config);
    bench.measure_rates(machine);
    machine.inside = bench.measure_link(one_host ? active : host);
    machine.between = one_host ? machine.inside : bench.measure_link(world);
    time_parts(machine, bench, model, config);
  }
  world.barrier().wait();
  machine.overhead =
      config.on_gpus() ? kGpuOverhead : detail::resident_bytes() - static_cast<double>(ops::cached_bytes());
  return machine;
}

}  // namespace braid::train
