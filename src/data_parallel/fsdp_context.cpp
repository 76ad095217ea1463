#include "data_parallel/fsdp_context.h"

#include <algorithm>

namespace braid::detail {

std::shared_ptr<Conductor> Conductor::of_this_thread() {
  thread_local std::weak_ptr<Conductor> current;
  std::shared_ptr<Conductor> conductor = current.lock();
  if (!conductor) current = conductor = std::make_shared<Conductor>();
  return conductor;
}

void Conductor::add(const ShardedLayer::Ptr& layer) {
  std::erase_if(layers_, [](const auto& known) { return known.expired(); });
  layers_.push_back(layer);
}

std::vector<ShardedLayer::Ptr> Conductor::layers() const {
  std::vector<ShardedLayer::Ptr> alive;
  for (const auto& known : layers_) {
    if (auto layer = known.lock()) alive.push_back(std::move(layer));
  }
  return alive;
}

void Conductor::reduce(const std::shared_ptr<Unit>& unit, Accumulation how, bool overlap) {
  if (!unit->has_reduction_due(how)) return;
  advance();
  unit->reduce(how);
  if (std::ranges::find(in_flight_, unit) == in_flight_.end()) in_flight_.push_back(unit);
  if (!overlap) settle();
}

void Conductor::advance() {
  for (const auto& unit : std::exchange(in_flight_, {})) {
    if (unit->advance()) in_flight_.push_back(unit);
  }
}

void Conductor::settle() {
  while (!in_flight_.empty()) advance();
}

void Conductor::expect_end_of_backward() {
  recover();
  end_.request();
}

void Conductor::recover() {
  if (end_.abandoned()) abandon();
}

void Conductor::abandon() {
  in_flight_.clear();
  for (const auto& layer : layers()) layer->abandon();
}

void Conductor::end_of_backward(bool intact) {
  if (!intact) {
    abandon();
    throw Error(
        "this backward follows one that threw, and their gradients have mixed; zero them and run forward again");
  }
  const std::vector<ShardedLayer::Ptr> all = layers();
  for (auto layer = all.rbegin(); layer != all.rend(); ++layer) {
    if (!(*layer)->scheduled()) (*layer)->end_of_backward();
  }
  settle();
}

}  // namespace braid::detail
