#include "data_parallel/fsdp_context.h"

#include "data_parallel/token_axes.h"

#include <algorithm>

namespace braid::detail {

std::shared_ptr<FsdpContext> FsdpContext::of_this_thread() {
  thread_local std::weak_ptr<FsdpContext> current;
  std::shared_ptr<FsdpContext> context = current.lock();
  if (!context) current = context = std::make_shared<FsdpContext>();
  return context;
}

void FsdpContext::add(const ShardedLayer::Ptr& layer) {
  std::erase_if(layers_, [](const auto& known) { return known.expired(); });
  layers_.push_back(layer);
}

std::vector<ShardedLayer::Ptr> FsdpContext::layers() const {
  std::vector<ShardedLayer::Ptr> alive;
  for (const auto& known : layers_) {
    if (auto layer = known.lock()) alive.push_back(std::move(layer));
  }
  return alive;
}

DataAxes FsdpContext::holders(const DataAxes& axes, const Group& cut_over) {
  if (cut_over.size() == 1) return axes;
  const auto within = [&](const Group& group) {
    for (const Holders& known : holders_) {
      if (known.group == group && known.cut_over == cut_over) return known.holders;
    }
    return holders_.emplace_back(Holders{group, cut_over, holders_in(group, cut_over)}).holders;
  };
  return {within(axes.replicate), within(axes.shard)};
}

void FsdpContext::reduce(Reductions reductions, bool overlap) {
  std::erase_if(reductions, [](const auto& one) { return !one.first->has_reduction_due(one.second); });
  if (reductions.empty()) return;
  if (!std::ranges::all_of(reductions, [](const auto& one) { return one.first->is_light(); })) advance();
  for (const auto& [unit, how] : reductions) {
    unit->reduce(how);
    if (std::ranges::find(in_flight_, unit) == in_flight_.end()) in_flight_.push_back(unit);
    unchecked_.push_back(unit);
  }
  if (!overlap) wait_for_reductions();
}

void FsdpContext::advance() {
  for (const auto& unit : std::exchange(in_flight_, {})) {
    if (unit->advance()) in_flight_.push_back(unit);
  }
}

void FsdpContext::wait_for_reductions() {
  while (!in_flight_.empty()) advance();
  for (const auto& unit : std::exchange(unchecked_, {})) unit->check_step_sizes();
}

void FsdpContext::expect_end_of_backward() {
  recover();
  end_.request();
}

void FsdpContext::recover() {
  if (end_.abandoned()) abandon();
}

void FsdpContext::abandon() {
  in_flight_.clear();
  unchecked_.clear();
  for (const auto& layer : layers()) layer->abandon();
}

void FsdpContext::end_of_backward(bool intact) {
  if (!intact) {
    abandon();
    throw Error(
        "this backward follows one that threw, and their gradients have mixed; zero them and run forward again");
  }
  const std::vector<ShardedLayer::Ptr> all = layers();
  for (auto layer = all.rbegin(); layer != all.rend(); ++layer) {
    if (!(*layer)->scheduled()) (*layer)->end_of_backward();
  }
  wait_for_reductions();
}

}  // namespace braid::detail
