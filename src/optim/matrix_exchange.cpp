#include "optim/matrix_exchange.h"

#include <braid/comm/control.h>
#include <braid/error.h>

#include "optim/world_check.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <numeric>

namespace braid::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixExchange::Carried, owner, parameter, index)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixExchange::Part, carrier, matrix, offsets, sizes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixExchange::Round, shapes, carried, parts)

namespace {

using Round = MatrixExchange::Round;
using Pair = std::array<int64_t, 2>;

/// A rank's box of a parameter. A lone matrix counts as a stack of one.
struct StackBox {
  std::string name;
  bool is_distributed = false;
  std::array<int64_t, 3> shape{};
  std::array<int64_t, 3> offsets{};
  std::array<int64_t, 3> sizes{};
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StackBox, name, is_distributed, shape, offsets, sizes)

StackBox stack_box(const Parameter& parameter) {
  const auto padded = [](at::IntArrayRef values, int64_t first) {
    return std::array{values.size() == 3 ? values[0] : first, values[values.size() - 2], values.back()};
  };
  const auto has_others = [](const Placement& on) { return on.group.size() > 1; };
  return {parameter.name(), std::ranges::any_of(parameter.placements(), has_others), padded(parameter.shape(), 1),
          padded(parameter.offsets(), 0), padded(parameter.local().sizes(), 1)};
}

/// Who holds each box of a matrix. A holder's `owner` is its own rank here.
struct HeldMatrix {
  struct Box {
    Pair sizes{};
    std::vector<MatrixExchange::Carried> holders;
  };
  std::string name;
  Pair shape{};
  std::map<Pair, Box> boxes;  ///< By their offsets.
};

std::vector<HeldMatrix> find_matrices(const std::vector<std::string>& listings) {
  std::map<std::pair<std::string, int64_t>, HeldMatrix> by_name;
  std::vector<HeldMatrix> matrices;
  for (int rank = 0; rank < std::ssize(listings); ++rank) {
    const auto stacks = nlohmann::json::parse(listings[rank]).get<std::vector<StackBox>>();
    for (int64_t parameter = 0; parameter < std::ssize(stacks); ++parameter) {
      const auto& [name, is_distributed, shape, offsets, sizes] = stacks[parameter];
      for (int64_t index = 0; index < sizes[0] && sizes[1] * sizes[2] > 0; ++index) {
        const HeldMatrix found{name, {shape[1], shape[2]}};
        HeldMatrix& matrix = is_distributed ? by_name.try_emplace({name, offsets[0] + index}, found).first->second
                                            : matrices.emplace_back(found);
        HeldMatrix::Box& box = matrix.boxes[{offsets[1], offsets[2]}];
        if (matrix.shape != found.shape || (!box.holders.empty() && box.holders.back().owner == rank))
          throw UsageError("two parameters are named '{}'; list them with their names in the whole model", name);
        box.sizes = {sizes[1], sizes[2]};
        box.holders.push_back({rank, parameter, index});
      }
    }
  }
  for (auto& [name, matrix] : by_name) {
    int64_t held = 0;
    for (const auto& [offsets, box] : matrix.boxes) held += box.sizes[0] * box.sizes[1];
    if (held != matrix.shape[0] * matrix.shape[1]) {
      throw UsageError("the ranks pass {} elements of '{}', whose matrix is {}; pass it on every rank that holds it",
                       held, matrix.name, matrix.shape);
    }
    matrices.push_back(std::move(matrix));
  }
  return matrices;
}

int least_loaded_holder(const HeldMatrix& matrix, const std::vector<double>& loads) {
  int best = matrix.boxes.begin()->second.holders.front().owner;
  for (const auto& [offsets, box] : matrix.boxes) {
    for (const auto& holder : box.holders) best = loads[holder.owner] < loads[best] ? holder.owner : best;
  }
  return best;
}

/// The rounds of each rank.
std::vector<std::vector<Round>> plan_rounds(std::vector<HeldMatrix> matrices, size_t ranks,
                                            const MatrixExchange::Cost& cost, int64_t round_elements) {
  const auto cost_of = [&](const HeldMatrix& matrix) { return cost(matrix.shape[0], matrix.shape[1]); };
  std::ranges::stable_sort(matrices, std::greater(), cost_of);
  std::vector<double> loads(ranks);
  std::vector<int64_t> elements(ranks);
  std::map<int64_t, std::vector<Round>> rounds;
  for (const HeldMatrix& matrix : matrices) {
    const int owner = least_loaded_holder(matrix, loads);
    std::vector<Round>& round = rounds.try_emplace(elements[owner] / round_elements, ranks).first->second;
    loads[owner] += cost_of(matrix);
    elements[owner] += matrix.shape[0] * matrix.shape[1];
    for (const auto& [offsets, box] : matrix.boxes) {
      const auto carrier =
          std::ranges::min(box.holders, {}, [&](const auto& one) { return std::abs(one.owner - owner); });
      round[carrier.owner].carried.push_back({owner, carrier.parameter, carrier.index});
      round[owner].parts.push_back({carrier.owner, std::ssize(round[owner].shapes), offsets, box.sizes});
    }
    round[owner].shapes.push_back(matrix.shape);
  }

  std::vector<std::vector<Round>> plans(ranks);
  for (auto& [number, round] : rounds) {
    for (size_t rank = 0; rank < ranks; ++rank) {
      std::ranges::stable_sort(round[rank].carried, {}, &MatrixExchange::Carried::owner);
      std::ranges::stable_sort(round[rank].parts, {}, &MatrixExchange::Part::carrier);
      plans[rank].push_back(std::move(round[rank]));
    }
  }
  return plans;
}

/// The buffer of an all-to-all, with the places in it of the boxes that travel.
struct Message {
  Message(const std::vector<std::pair<int, Pair>>& boxes, const Group& world) : splits(world.size()) {
    for (const auto& [peer, sizes] : boxes) splits[peer] += sizes[0] * sizes[1];
    flat = at::empty({std::reduce(splits.begin(), splits.end())}, at::dtype(at::kBFloat16).device(world.device()));
    for (int64_t start = 0; const auto& [peer, sizes] : boxes) {
      views.push_back(flat.narrow(0, start, sizes[0] * sizes[1]).view(sizes));
      start += sizes[0] * sizes[1];
    }
  }

  Future send_to(const Message& other, const Group& world) const {
    return world.all_to_all(other.flat, flat, other.splits, splits);
  }

  std::vector<int64_t> splits;
  at::Tensor flat;
  Tensors views;
};

}  // namespace

MatrixExchange::MatrixExchange(const Parameters& parameters, Group world, const Cost& cost, int64_t round_elements)
    : world_(std::move(world)) {
  std::vector<StackBox> stacks;
  run_on_all_ranks(world_, [&] { check_world_holds(parameters, world_, /*replicas_too=*/true); });
  for (const Parameter& parameter : parameters) {
    stacks.push_back(stack_box(parameter));
    std::vector<Group>& groups = replicas_.emplace_back();
    for (const Placement& on : parameter.placements()) {
      if (!on.sharded && on.group.size() > 1) groups.push_back(on.group);
    }
  }
  const std::vector<std::string> listings = gather_text(world_, nlohmann::json(stacks).dump());
  std::vector<std::string> plans;
  run_on_rank_zero(world_, [&] {
    for (const auto& plan : plan_rounds(find_matrices(listings), listings.size(), cost, round_elements))
      plans.push_back(nlohmann::json(plan).dump());
  });
  nlohmann::json::parse(scatter_text(world_, plans)).get_to(rounds_);
  for (const Round& round : rounds_) {
    for (const Carried& box : round.carried) carried_.emplace(box.parameter, box.index);
  }
}

void MatrixExchange::apply(const Tensors& boxes, const Function& function) const {
  for (const auto& [shapes, carried, parts] : rounds_) {
    Tensors own;
    std::vector<std::pair<int, Pair>> places;
    for (const auto& [owner, parameter, index] : carried) {
      const at::Tensor& box =
          own.emplace_back(boxes[parameter].dim() == 3 ? boxes[parameter][index] : boxes[parameter]);
      places.emplace_back(owner, Pair{box.size(0), box.size(1)});
    }
    const Message of_carrier(std::exchange(places, {}), world_);
    for (const Part& part : parts) places.emplace_back(part.carrier, part.sizes);
    const Message of_owner(places, world_);

    Tensors matrices;
    for (const Pair& shape : shapes) matrices.push_back(of_owner.flat.new_empty(shape));
    const auto box_of = [&](const Part& part) {
      return matrices[part.matrix].narrow(0, part.offsets[0], part.sizes[0]).narrow(1, part.offsets[1], part.sizes[1]);
    };
    for (size_t i = 0; i < own.size(); ++i) of_carrier.views[i].copy_(own[i]);
    of_carrier.send_to(of_owner, world_).wait();
    for (size_t i = 0; i < parts.size(); ++i) box_of(parts[i]).copy_(of_owner.views[i]);
    for (at::Tensor& matrix : matrices) matrix = function(matrix);
    for (size_t i = 0; i < parts.size(); ++i) of_owner.views[i].copy_(box_of(parts[i]));
    of_owner.send_to(of_carrier, world_).wait();
    for (size_t i = 0; i < own.size(); ++i) own[i].copy_(of_carrier.views[i]);
  }
  share_with_replicas(boxes);
}

void MatrixExchange::share_with_replicas(const Tensors& boxes) const {
  size_t axes = 0;
  for (int64_t parameter = 0; parameter < std::ssize(boxes); ++parameter) {
    axes = std::max(axes, replicas_[parameter].size());
    const at::Tensor stack = boxes[parameter].dim() == 3 ? boxes[parameter] : boxes[parameter].unsqueeze(0);
    for (int64_t index = 0; index < stack.size(0); ++index) {
      if (!carried_.contains({parameter, index})) stack[index].zero_();
    }
  }

  for (size_t axis = 0; axis < axes; ++axis) {
    std::vector<std::pair<Group, Tensors>> sums;
    for (size_t parameter = 0; parameter < boxes.size(); ++parameter) {
      if (axis >= replicas_[parameter].size()) continue;
      const Group& group = replicas_[parameter][axis];
      const auto sum = std::ranges::find(sums, group, &std::pair<Group, Tensors>::first);
      (sum == sums.end() ? sums.emplace_back(group, Tensors()) : *sum).second.push_back(boxes[parameter]);
    }
    std::vector<Future> pending;
    for (const auto& [group, tensors] : sums) pending.push_back(group.all_reduce(tensors));
    Future::all(std::move(pending)).wait();
  }
}

}  // namespace braid::detail
