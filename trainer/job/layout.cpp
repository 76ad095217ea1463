#include "job/layout.h"

#include <braid/models/context_plan.h>
#include <braid/models/expert_plan.h>
#include <braid/models/router.h>
#include <braid/nn/device.h>
#include <braid/nn/recompute.h>
#include <braid/nn/sequence.h>
#include <braid/pipeline/tracer.h>
#include <braid/schedule/csv.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>

#include "hub/adapters.h"
#include "job/balancing.h"
#include "job/check.h"
#include "support/counted.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

namespace braid::train {
namespace {

/// The samples of the data-parallel rank that has the most.
int64_t largest_share(const Config& config) {
  return at::ceil_div(config.training.global_batch, config.parallel.data_ranks());
}

schedule::Schedule generated_schedule(const Config& config) {
  const int64_t microbatches = at::ceil_div(largest_share(config), chosen_microbatch(config));
  if (microbatches > kMostMicrobatches) {
    throw UsageError(
        "training.global_batch = {} in microbatches of {} gives a rank {} of them in a step, and the limit is {}; "
        "raise "
        "training.microbatch to {}, or lower training.global_batch",
        config.training.global_batch, chosen_microbatch(config), microbatches, kMostMicrobatches,
        at::ceil_div(largest_share(config), kMostMicrobatches));
  }
  return schedule::generate(config.parallel.schedule,
                            {.ranks = static_cast<int>(config.parallel.pp),
                             .microbatches = static_cast<int>(microbatches),
                             .stages_per_rank = static_cast<int>(config.parallel.stages_per_rank)});
}

schedule::Schedule schedule_from_file(const Config& config) {
  const auto& parallel = config.parallel;
  const std::string file = parallel.schedule_file.string();
  if (std::error_code unknown; is_other(parallel.schedule_file, unknown)) {
    throw UsageError(
        "parallel.schedule_file: '{}' is a device or a pipe, but every rank must read it; save it as a file", file);
  }
  schedule::Schedule schedule = schedule::read_csv(file);
  if (!schedule.trains()) throw UsageError("the schedule in '{}' has no backward actions, so it cannot train", file);
  if (std::ssize(schedule.ranks) != parallel.pp) {
    throw UsageError("'{}' has a row for each of {} ranks, but parallel.pp is {}; set it to {}", file,
                     schedule.ranks.size(), parallel.pp, schedule.ranks.size());
  }
  if (parallel.stages_per_rank > 0 && parallel.stages_per_rank * parallel.pp != schedule.stages()) {
    throw UsageError("'{}' has {} stages on {} ranks, but parallel.stages_per_rank is {}; leave it unset", file,
                     schedule.stages(), parallel.pp, parallel.stages_per_rank);
  }
  const int64_t share = largest_share(config);
  const int64_t count = schedule.microbatches();
  if (count > share) {
    throw UsageError("'{}' has {} microbatches, but a rank has only {} samples; raise training.global_batch to {}",
                     file, count, share, count * config.parallel.data_ranks());
  }
  const bool fixed = config.training.reproducible;
  const int64_t size = fixed ? chosen_microbatch(config) : config.training.microbatch;
  if (size > 0 && (fixed ? at::ceil_div(share, size) > count
                         : at::ceil_div(share, size) != count && at::ceil_div(share, count) != size)) {
    throw UsageError(
        "'{}' has {} microbatches, but training.microbatch = {} cuts a rank's {} samples into {}; set it "
        "to {}",
        file, count, size, share, at::ceil_div(share, size), at::ceil_div(share, count));
  }
  return schedule;
}

std::vector<std::string> choose_split_points(const Config& config, const Layers& layers,
                                             const schedule::Schedule& schedule) {
  const int stages = schedule.stages();
  if (stages > std::ssize(layers)) {
    const auto each = at::ceil_div<int64_t>(stages, config.parallel.pp);
    throw UsageError(
        "parallel.pp = {} needs {} stages with this schedule, but the model has only {} layers, embedding, "
        "norm and head included; lower it to {}",
        config.parallel.pp, stages, layers.size(), std::ssize(layers) / each);
  }
  std::vector<std::string> balanced = balanced_split_points(layers, schedule.placement());
  const std::vector<std::string>& points = config.parallel.split_points;
  if (points.empty()) return balanced;
  if (stages == 1) throw UsageError("parallel.split_points needs a pipeline; set parallel.pp to {}", points.size() + 1);
  if (std::ssize(split(layers, points)) != stages) {
    throw UsageError(
        "parallel.split_points makes {} stages, but parallel.pp = {} needs {} with this schedule; set it "
        "to '{}', or leave it unset",
        points.size() + 1, config.parallel.pp, stages, fmt::join(balanced, ","));
  }
  return points;
}

/// With the parts of a block that is cut in its place.
Layers layers_to_cut(const Model& model, const Layout& layout) {
  Layers layers;
  for (const Layers& stage : split(model.layers(DecoderOutput::Loss), layout.split_points))
    layers.insert(layers.end(), stage.begin(), stage.end());
  return with_hidden_balance_loss(layers, model);
}

Layers traced_layers(const Config& config, const Model& model, const Layout& layout) {
  std::vector<std::string> names;
  for (const Layer& layer : layers_to_cut(model, layout)) names.push_back(layer.name());
  const Layers layers =
      with_adapters(with_hidden_balance_loss(model.layers(DecoderOutput::Loss), model), model, config);
  const auto module = std::make_shared<Sequence>(layers);
  // The example only finds the layers' parameters, and runs on the whole model. Each real shape gets its own trace.
  constexpr int64_t kExampleLength = 8;
  const at::Tensor tokens = at::zeros({1, std::min(config.training.seq_len, kExampleLength)}, at::kLong);
  Tensors example = {tokens};
  std::vector<std::string> reads = module->named_inputs();
  if (model.decoder.experts) reads.emplace_back(kTokenMask);
  for (const std::string& name : reads)
    example.push_back(name == kSampleKeys ? at::zeros({1}, at::kLong) : tokens.clone());
  // Positions come last, if the batch has them. Such a batch gets a trace of its own.
  reads.emplace_back(kPositions);
  const auto run = [layers, reads](const Tensors& inputs) {
    NamedTensors named;
    for (size_t i = 1; i < inputs.size(); ++i) named[reads[i - 1]] = inputs[i];
    return forward(layers, {inputs[0]}, std::move(named));
  };
  Layers traced = trace_layers({module, run}, example, names, {.retrace = false});
  for (const std::string& name : std::span(reads).first(reads.size() - 1)) traced.front().read(name);
  traced.front().read_optional(kPositions).wrap([](Layer::Forward inner) {
    return [inner = std::move(inner)](Tensors inputs) {
      if (!inputs.back().defined()) inputs.pop_back();
      return inner(std::move(inputs));
    };
  });
  traced.back().add_loss();
  return traced;
}

}  // namespace

int64_t chosen_microbatch(const Config& config) {
  // Enough tokens for matrix products to run at full speed, unless a pipeline needs more microbatches to stay busy.
  constexpr int64_t kCpuTokens = 1024;
  constexpr int64_t kGpuTokens = 4096;
  constexpr int64_t kMicrobatchesPerRank = 4;
  constexpr int64_t kMicrobatchesInAnyLayout = 8;
  const auto& training = config.training;
  if (training.microbatch > 0) return training.microbatch;
  const int64_t tokens = config.gpus.microbatch_tokens > 0 ? config.gpus.microbatch_tokens
                         : config.on_gpus()                ? kGpuTokens
                                                           : kCpuTokens;
  const int64_t least_count = config.parallel.pp == 1 ? 1 : kMicrobatchesPerRank * config.parallel.pp;
  const int64_t most =
      training.reproducible ? training.global_batch / kMicrobatchesInAnyLayout : largest_share(config) / least_count;
  return std::max<int64_t>(std::min(tokens / at::ceil_div(training.seq_len, config.parallel.cp), most), 1);
}

std::vector<std::string> balanced_split_points(const Layers& layers, const std::vector<int>& placement) {
  std::vector<std::string> points;
  for (const Layers& stage : balance(layers, placement)) points.push_back(stage.front().name());
  points.erase(points.begin());
  return points;
}

Sharding chosen_sharding(const Config& config, const Degrees& degrees) {
  const auto& keys = config.parallel;
  // A pipeline has small microbatches, and a rank has only part of the model anyway.
  const bool saves_memory = degrees.pp == 1 && degrees.shard_ranks() > 1;
  Sharding sharding{saves_memory, saves_memory ? Accumulation::Sharded : Accumulation::Unsharded};
  if (keys.accumulation == "unsharded") sharding.accumulation = Accumulation::Unsharded;
  if (keys.accumulation == "sharded") sharding.accumulation = Accumulation::Sharded;
  if (keys.accumulation == "reduced") sharding.accumulation = Accumulation::Reduced;
  if (keys.reshard_after_forward != "auto") sharding.reshard_after_forward = keys.reshard_after_forward == "true";
  return sharding;
}

Layout plan_layout(const Config& config, const Model& model) {
  check_balancing(config, model);
  const auto& keys = config.parallel;
  check_degrees(config, model);
  Layout layout{.degrees = static_cast<const Degrees&>(keys),
                .keeps_replicas_apart = keys.is_elastic(),
                .sharding = chosen_sharding(config, keys)};

  const bool from_file = !keys.schedule_file.empty();
  layout.schedule = schedule::compile(from_file ? schedule_from_file(config) : generated_schedule(config));
  layout.split_points = choose_split_points(config, model.layers(), layout.schedule);
  if (from_file || !layout.split_points.empty())
    layout.schedule_name = from_file ? keys.schedule_file.filename().string() : keys.schedule;
  layout.microbatches = layout.schedule.microbatches();
  layout.microbatch = config.training.reproducible ? chosen_microbatch(config)
                                                   : at::ceil_div<int64_t>(largest_share(config), layout.microbatches);

  if (config.dtype() == "bfloat16") layout.precision.compute_dtype = at::kBFloat16;
  if (config.training.reproducible) {
    constexpr int64_t kUsesOfATiedWeight = 2;
    layout.precision.exact_terms =
        kUsesOfATiedWeight * keys.cp * keys.tp * at::ceil_div(config.training.global_batch, layout.microbatch);
  }
  return layout;
}

Mesh Layout::make_mesh(const Group& world) const {
  std::vector<Mesh::Axis> axes;
  for (const Axis& axis : kAxes) axes.push_back({axis.name, static_cast<int>(degrees.*axis.degree)});
  if (keeps_replicas_apart)
    std::ranges::stable_partition(axes, [](const auto& axis) { return axis.name == "dp_replicate"; });
  return {world, std::move(axes)};
}

Group Layout::data_group(const Mesh& mesh) { return mesh[{"dp_replicate", "dp_shard"}]; }

std::string Layout::describe() const {
  std::string text = fmt::format("{}: {}", detail::counted(degrees.ranks(), "rank"), degrees.describe());
  if (!schedule_name.empty()) text += "; " + schedule_name;
  if (!split_points.empty()) text += fmt::format(", cut before {}", fmt::join(split_points, ","));
  return text;
}

DistributedModel apply_layout(const Config& config, const Model& model, const Layout& layout, const Mesh& mesh) {
  const bool traces = config.parallel.split_mode == "tracer";
  const Layers layers =
      traces ? traced_layers(config, model, layout) : with_adapters(layers_to_cut(model, layout), model, config);
  if (config.parallel.tp > 1) parallelize(layers, mesh["tp"], model.plan(config.parallel.sequence_parallel));
  if (layout.degrees.cp > 1) parallelize(layers, mesh["cp"], decoder_context_plan(model.decoder));
  const Group shards = layout.degrees.cp > 1 ? mesh[{"dp_shard", "cp"}] : mesh["dp_shard"];
  if (const auto ep = static_cast<int>(layout.degrees.ep); ep > 1) {
    // Neighbouring ranks have the fastest links, and the all-to-all is on the critical path.
    parallelize(layers, shards.split(shards.rank() / ep, "ep"), decoder_expert_plan(model.decoder));
  }
  Pipeline pipeline(split(layers, layout.split_points), layout.schedule, mesh["pp"]);

  if (config.training.recompute != "none") {
    const Recompute mode = config.training.recompute == "full" ? Recompute::Full : Recompute::Selective;
    for (const Layer& layer : pipeline.layers()) {
      if (model.is_block(layer.name())) recompute(layer, mode);
    }
  }
  to_device(pipeline.layers(), mesh.world().device());
  set_precision(pipeline.layers(), layout.precision);
  DistributedModel distributed{pipeline};
  if (shards.size() > 1) {
    fully_shard(pipeline.layers(), {mesh["dp_replicate"], shards},
                {.reshard_after_forward = layout.sharding.reshard_after_forward,
                 .accumulation = layout.sharding.accumulation,
                 .reduce = Reduce::Sum});
  } else if (layout.degrees.replicas() > 1) {
    distributed.replicas.emplace(pipeline.layers(), mesh["dp_replicate"], DataParallelOptions{.reduce = Reduce::Sum});
  }
  return distributed;
}

}  // namespace braid::train
