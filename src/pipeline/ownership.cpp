#include "pipeline/ownership.h"

#include "nn/parameter_state.h"
#include "nn/replicas.h"
#include "nn/residence.h"

#include <algorithm>

namespace braid::detail {

std::shared_ptr<Ownership> Ownership::of(const Program& program, const std::shared_ptr<const Group>& pipeline) {
  auto self = std::make_shared<Ownership>();
  self->pipeline_ = pipeline;
  for (size_t stage = 0; stage < program.stages.size(); ++stage) {
    const bool own = program.placement[stage] == program.group.rank();
    for (const Layer& layer : program.stages[stage].layers) {
      LayerState& state = state_of(layer);
      auto& pipelines = own ? state.local_pipelines : state.remote_pipelines;
      std::erase_if(pipelines, std::mem_fn(&std::weak_ptr<const Group>::expired));
      pipelines.push_back(pipeline);
      self->layers_.push_back({state.weak_from_this(), own});
      self->own_layers_to_build_ += own ? 1 : 0;
    }
  }
  self->is_whole_model_ = std::ranges::all_of(self->layers_, &WatchedLayer::own);
  for (size_t index = 0; index < self->layers_.size(); ++index) {
    const auto layer = self->layers_[index].state.lock();
    // Not through `Layer::when_built`, since watching is no transformation and leaves the layer its parts.
    if (layer->build) layer->when_built.emplace_back([self, index](Layer& /*built*/) { self->on_built(index); });
    if (!layer->build) self->on_built(index);
  }
  return self;
}

void Ownership::on_built(size_t index) {
  const auto layer = layers_[index].state.lock();
  const bool own = layers_[index].own;
  own_layers_to_build_ -= own ? 1 : 0;
  if (pipeline_.expired() && (own || !diverged_)) return;

  const auto is_unnamed = [](const Parameter& parameter) { return state_of(parameter).explicit_name.empty(); };
  if (!is_whole_model_) {
    // A layer that was never deferred is known on every rank, so only the layers before it can surprise.
    if (own && !layer->built.deferred && std::ranges::any_of(layer->parameters, is_unnamed))
      look_into_unbuilt_layers(index);
    if (std::ranges::any_of(layer->built.captured, is_unnamed)) look_into_unbuilt_layers(layers_.size());
  }

  layer->parameters = parameters(*layer->built.module, layer->built.prefix);
  for (Parameter& parameter : layer->parameters) parameter = add(parameter, index, /*is_buffer=*/false).tensor;
  for (const auto& [name, buffer] : named_buffers(*layer->built.module, layer->built.prefix)) {
    add(Parameter(buffer, name), index, /*is_buffer=*/true);
  }
}

// Each copy is dropped at once, so this takes the memory of one layer. A copy's buffers stay unknown, and need not be
// known: a buffer is never tied.
void Ownership::look_into_unbuilt_layers(size_t end) {
  while (looked_into_ < end) {
    const size_t index = looked_into_++;
    const auto layer = layers_[index].state.lock();
    if (!layer || !layer->build) continue;
    for (const Parameter& parameter : layer->build_copy().captured) add(parameter, index, /*is_buffer=*/false);
  }
}

Ownership::Member& Ownership::add(const Parameter& tensor, size_t layer, bool is_buffer) {
  const auto [place, is_new] = member_of_.try_emplace(id_of(tensor.tensor()), members_.size());
  Member& member = is_new ? members_.emplace_back(Member{tensor, layer, is_buffer}) : members_[place->second];
  if (layer < member.first_layer) member = {tensor, layer, is_buffer, member.own};
  member.own |= layers_[layer].own;

  ParameterState& state = state_of(tensor);
  state.remote_pipeline = member.own ? std::weak_ptr<const Group>() : pipeline_;
  if (member.own) {
    state.local_pipeline = pipeline_;
    state.on_fill = [weak = weak_from_this(), index = place->second] {
      if (const auto self = weak.lock()) self->on_fill(index);
    };
  } else if (diverged_) {
    disown(member);
  }
  return member;
}

bool Ownership::is_tied_on_purpose(const Member& member) const {
  return !layers_[member.first_layer].own || !state_of(member.tensor).explicit_name.empty();
}

// Loading a checkpoint changes only the ranks' own members, as a step does. What an earlier pipeline has trained here
// is kept until this one has fetched it.
void Ownership::on_fill(size_t member) {
  if (pipeline_.expired() || is_whole_model_) return;
  state_of(members_[member].tensor).residence = Residence::Here;
  if (own_layers_to_build_ > 0 || std::exchange(reveals_, reveal_count()) == reveal_count()) return;
  diverged_ = true;
  for (const Member& other : members_) {
    if (!other.own && state_of(other.tensor).residence == Residence::Everywhere) disown(other);
  }
}

void Ownership::claim() {
  diverged_ = true;
  for (const Member& member : members_) {
    Residence& residence = state_of(member.tensor).residence;
    if (!member.own) disown(member);
    if (member.own && !is_whole_model_ && residence == Residence::Everywhere) residence = Residence::Here;
  }
}

// A buffer stays readable, since most are constants, which any stage or the loss function may use.
void Ownership::disown(const Member& member) {
  if (member.is_buffer) state_of(member.tensor).residence = Residence::Elsewhere;
  if (!member.is_buffer) hide(member.tensor);
}

}  // namespace braid::detail
