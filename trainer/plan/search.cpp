// Branch and bound, best first. A queue holds layouts in the order of a bound on their time. A choice of degrees,
// microbatch and sharding enters it with the bound of a rank that never waits. When its turn comes, it is replaced by
// one candidate for each schedule and cut, with a tighter bound. When a candidate's turn comes, it is simulated. The
// search ends when nothing in the queue can be among the best.

#include "plan/search.h"

#include <braid/pipeline/split.h>
#include <braid/schedule/generators.h>

#include "job/check.h"
#include "job/layout.h"
#include "plan/choices.h"
#include "support/counted.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <queue>

namespace braid::train {
namespace {

struct Cut {
  std::vector<std::string> split_points;
  std::vector<StageParts> stages;
  std::vector<int> placement;
  bool is_default = true;
};

struct Candidate {
  Choice choice;
  std::string schedule;
  int64_t stages_per_rank = 1;
  const Cut* cut = nullptr;  // Null while the candidate stands for all schedules of its choice.
  Estimate estimate;
  size_t number = 0;  // Of two equally fast candidates, the one that was made first wins.

  auto family() const { return std::tuple<Degrees, std::string>(choice, schedule); }
  bool operator>(const Candidate& other) const {
    return std::pair(estimate.seconds, number) > std::pair(other.estimate.seconds, other.number);
  }
};

class Search {
 public:
  Search(const Model& model, const Config& config, const Machine& machine)
      : model_(model), config_(config), machine_(machine), finest_(finest_layers(model, model.layers())) {}

  std::vector<Proposal> best(size_t count) {
    const std::vector<Choice> choices = all_choices(model_, config_, machine_);
    for (const Choice& choice : choices) add({.choice = choice, .estimate = estimator_for(choice).bound()});
    std::vector<Candidate> found = simulate_best(count);
    if (found.empty()) find_leanest();
    if (found.empty() && least_memory_ == INFINITY) {
      std::vector<std::string> fixed;
      std::ranges::copy_if(config_.overridden, std::back_inserter(fixed), [](const std::string& key) {
        return key.starts_with("parallel.") && key != "parallel.auto";
      });
      throw UsageError(
          "no layout of {} ranks has the command line's {}; remove or change one. The ranks are pp x dp_replicate x "
          "dp_shard x cp x tp, and ep divides dp_shard x cp",
          config_.parallel.auto_ranks, fmt::join(fixed, ", "));
    }
    if (found.empty()) {
      throw UsageError("no layout of {} fits in {} a rank: the leanest takes {}. Use more ranks, {}or raise --memory",
                       detail::counted(config_.parallel.auto_ranks, "rank"), describe_bytes(machine_.memory),
                       describe_bytes(least_memory_),
                       config_.on_gpus() && !config_.optimizer.offload ? "set optimizer.offload, " : "");
    }
    std::vector<Proposal> proposals;
    for (const Candidate& candidate : found) proposals.push_back({candidate.estimate, flags_of(candidate)});
    return proposals;
  }

 private:
  Estimator estimator_for(const Choice& choice) {
    const auto [costs, is_new] = layer_costs_.try_emplace({choice.tp, choice.cp, choice.ep, choice.microbatch});
    if (is_new) costs->second = layer_costs(model_, config_, choice, choice.microbatch);
    return {model_, config_, machine_, choice, costs->second};
  }

  void add(Candidate candidate) {
    candidate.number = made_++;
    if (candidate.estimate.memory <= machine_.memory) {
      queue_.push(std::move(candidate));
    } else if (candidate.cut == nullptr) {
      too_large_.emplace_back(candidate.estimate.memory, candidate.choice);
    } else {
      least_memory_ = std::min(least_memory_, candidate.estimate.memory);
    }
  }

  /// Brings `least_memory_` up to date with the choices that were too large to look into.
  void find_leanest() {
    std::ranges::sort(too_large_, {}, &std::pair<double, Choice>::first);
    for (const auto& [memory, choice] : too_large_) {
      if (memory < least_memory_) add_schedules(choice);
    }
  }

  void add_schedules(const Choice& choice) {
    const auto& keys = config_.parallel;
    const Estimator estimator = estimator_for(choice);
    const std::vector<std::string> names = choice.pp == 1 ? std::vector<std::string>{"1F1B"} : schedule::names();
    const std::vector<int64_t> depths = choice.pp == 1 ? std::vector<int64_t>{1} : std::vector<int64_t>{1, 2, 4, 8};
    for (const std::string& name : values_of(config_, "parallel.schedule", keys.schedule, names)) {
      for (const int64_t depth : values_of(config_, "parallel.stages_per_rank", keys.stages_per_rank, depths)) {
        // With one stage a rank, the schedules that take any number are others under a new name.
        const bool twin = depth == 1 && !is_fixed(config_, "parallel.schedule") && outline(name, choice.pp, 2, 1);
        const auto& shape = outline(name, choice.pp, depth, choice.microbatches(config_));
        if (twin || !shape) continue;
        for (const Cut& cut : cuts(shape->placement))
          add({choice, name, depth, &cut, estimator.bound(cut.stages, shape->placement, shape->warm_up)});
      }
    }
  }

  struct Outline {
    std::vector<int> placement;
    int warm_up = 0;
  };

  /// Nothing if the schedule cannot have that shape.
  const std::optional<Outline>& outline(const std::string& name, int64_t ranks, int64_t depth, int64_t microbatches) {
    static const std::optional<Outline> none;
    const bool too_many =
        microbatches > kMostMicrobatches || ranks * depth * microbatches > schedule::kMaxStageMicrobatches;
    if (ranks * depth > model_.decoder.layers + 3 || too_many) return none;
    // More microbatches only make the warm-up longer.
    const int64_t few = std::min<int64_t>(microbatches, 32);
    const auto [known, is_new] = outlines_.try_emplace({name, ranks, depth, few});
    if (!is_new) return known->second;
    try {
      const schedule::Schedule made = generate(name, ranks, depth, few);
      const auto& first = made.ranks[0];
      const auto backward =
          std::ranges::find_if(first, [](const auto& action) { return action.kind != schedule::Kind::Forward; });
      return known->second = Outline{made.placement(), static_cast<int>(backward - first.begin())};
    } catch (const UsageError&) {
      return none;
    }
  }

  static schedule::Schedule generate(const std::string& name, int64_t ranks, int64_t depth, int64_t microbatches) {
    return schedule::generate(name, {static_cast<int>(ranks), static_cast<int>(microbatches), static_cast<int>(depth)});
  }

  /// The trainer's own, which balances FLOPs, and one that balances times if that differs.
  const std::vector<Cut>& cuts(const std::vector<int>& placement) {
    const auto [known, is_new] = cuts_.try_emplace(placement);
    std::vector<Cut>& found = known->second;
    if (!is_new) return found;
    const auto add = [&](const std::vector<std::string>& points) {
      if (points.size() + 1 != placement.size() || (!found.empty() && found[0].split_points == points)) return;
      found.push_back({points, cut_into_stages(model_, finest_, points), placement, found.empty()});
    };
    const Layers layers = model_.layers();
    if (is_fixed(config_, "parallel.split_points") && !config_.parallel.split_points.empty()) {
      split(layers, config_.parallel.split_points);
      add(config_.parallel.split_points);
      return found;
    }
    add(balanced_split_points(layers, placement));
    const auto is_of_a_block = [this](const auto& timing) { return model_.layer_kinds[timing.first].in_block; };
    if (std::ranges::none_of(machine_.timings, is_of_a_block)) return found;
    const Estimator estimator(model_, config_, machine_, {});
    for (auto [layer, kind] : finest_layers(model_, layers)) layer.set_cost(estimator.seconds(kind));
    add(balanced_split_points(layers, placement));
    return found;
  }

  /// Many layouts differ only in what they do between steps, and share one simulation.
  Estimate simulate(const Candidate& candidate) {
    const Choice& choice = candidate.choice;
    const int64_t microbatches = choice.microbatches(config_);
    const Estimator estimator = estimator_for(choice);
    const std::vector<schedule::StageCosts> costs = estimator.price(candidate.cut->stages);
    std::vector<double> numbers;
    for (const auto& [forward, input, weight, transfer, activation] : costs)
      numbers.insert(numbers.end(), {forward, input, weight, transfer, activation});
    const auto [known, is_new] =
        simulations_.try_emplace({candidate.schedule, choice.pp, microbatches, std::move(numbers)});
    if (is_new) {
      budget_ -= std::ssize(costs) * microbatches;
      known->second =
          schedule::simulate(generate(candidate.schedule, choice.pp, candidate.stages_per_rank, microbatches), costs);
      for (schedule::RankTimeline& rank : known->second.ranks) rank.actions = std::vector<schedule::TimedAction>();
    }
    return estimator.summarize(candidate.cut->stages, candidate.cut->placement, known->second);
  }

  std::vector<Candidate> simulate_best(size_t count) {
    std::vector<Candidate> found;
    while (!queue_.empty()) {
      Candidate candidate = queue_.top();
      queue_.pop();
      const double least = candidate.estimate.seconds;
      if ((found.size() >= count && least >= found[count - 1].estimate.seconds) || (budget_ < 0 && !found.empty()))
        break;
      if (candidate.cut == nullptr) {
        add_schedules(candidate.choice);
        continue;
      }
      const auto kin = std::ranges::find(found, candidate.family(), &Candidate::family);
      if (kin != found.end() && least >= kin->estimate.seconds) continue;

      candidate.estimate = simulate(candidate);
      least_memory_ = std::min(least_memory_, candidate.estimate.memory);
      if (candidate.estimate.memory > machine_.memory) continue;
      if (kin == found.end()) {
        found.push_back(candidate);
      } else if (candidate.estimate.seconds < kin->estimate.seconds) {
        *kin = candidate;
      }
      std::ranges::stable_sort(found, {}, [](const Candidate& one) { return one.estimate.seconds; });
    }
    found.resize(std::min(found.size(), count));
    return found;
  }

  std::vector<std::string> flags_of(const Candidate& candidate) const {
    const Choice& choice = candidate.choice;
    std::vector<std::string> flags;
    const auto set = [&](const std::string& key, const auto& value, bool matters) {
      if (matters || config_.given.contains(key)) flags.push_back(fmt::format("--{}={}", key, value));
    };
    for (const Axis& axis : kAxes)
      set(fmt::format("parallel.{}", axis.name), choice.*axis.degree, choice.*axis.degree > 1);
    set("parallel.ep", choice.ep, choice.ep > 1 || (config_.from_torchtitan && model_.decoder.experts));
    set("parallel.schedule", candidate.schedule, choice.pp > 1 || config_.given.contains("parallel.schedule_file"));
    set("parallel.stages_per_rank", candidate.stages_per_rank, candidate.stages_per_rank > 2);
    if (!is_fixed(config_, "parallel.split_points")) {
      const bool own = !candidate.cut->is_default;
      set("parallel.split_points", own ? fmt::to_string(fmt::join(candidate.cut->split_points, ",")) : "", own);
    }
    if (!is_fixed(config_, "parallel.accumulation")) {
      set("parallel.accumulation", choice.scatters ? "sharded" : "unsharded", choice.shard_ranks() > 1);
    }
    set("parallel.reshard_after_forward", choice.reshards, choice.shard_ranks() > 1);
    if (!is_fixed(config_, "training.microbatch")) set("training.microbatch", choice.microbatch, true);
    set("training.recompute", kRecomputeModes.at(choice.recompute), choice.recompute > 0);
    // In a file of torchtitan's these would change with the degrees.
    if (config_.from_torchtitan) {
      set("training.global_batch", config_.training.global_batch, true);
      set("training.dtype", config_.dtype(), true);
    }
    return flags;
  }

  const Model& model_;
  const Config& config_;
  const Machine& machine_;
  FinestLayers finest_;
  std::map<std::tuple<std::string, int64_t, int64_t, int64_t>, std::optional<Outline>> outlines_;
  std::map<std::vector<int>, std::vector<Cut>> cuts_;
  std::map<std::array<int64_t, 4>, std::vector<PartCost>> layer_costs_;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue_;
  std::vector<std::pair<double, Choice>> too_large_;  // Each with the bound on its memory.
  std::map<std::tuple<std::string, int64_t, int64_t, std::vector<double>>, schedule::Simulation> simulations_;
  // The passes of a microbatch through a stage that may still be simulated, which are a few seconds' worth. Candidates
  // further down the order seldom gain more than the estimates' own error.
  int64_t budget_ = 20'000'000;
  size_t made_ = 0;
  double least_memory_ = INFINITY;
};

}  // namespace

std::string describe_bytes(double bytes) {
  return bytes < 1e9 ? fmt::format("{:.0f} MB", bytes / 1e6) : fmt::format("{:.2f} GB", bytes / 1e9);
}

std::vector<Proposal> search_layouts(const Model& model, const Config& config, const Machine& machine, size_t count) {
  if (config.overridden.contains("parallel.schedule_file")) {
    throw UsageError("a plan chooses among the built-in schedules; remove --parallel.schedule_file");
  }
  Config fixed = config;
  if (!is_fixed(config, "parallel.cp")) fixed.parallel.cp = 1;
  if (!is_fixed(config, "parallel.ep")) fixed.parallel.ep = 1;
  check_degrees(fixed, model);
  return Search(model, config, machine).best(count);
}

}  // namespace braid::train
