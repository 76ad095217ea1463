#include "data_parallel/replicated_parameter.h"

#include <braid/error.h>

#include "nn/parameter_state.h"

namespace braid::detail {

ReplicatedParameter::ReplicatedParameter(Parameter parameter, Group group, std::function<void()> on_gradient,
                                         std::function<at::Tensor()> zeroed_room)
    : parameter_(std::move(parameter)), group_(std::move(group)) {
  ParameterState& state = state_of(parameter_);
  if (state.on_gradient || state.fully_sharded) {
    throw UsageError("parameter '{}' is data parallel already; wrap or shard a model once", parameter_.name());
  }
  state.on_gradient = std::move(on_gradient);
  state.zeroed_room = std::move(zeroed_room);
  add_placement(parameter_, {.group = group_});
}

ReplicatedParameter::~ReplicatedParameter() {
  state_of(parameter_).on_gradient = nullptr;
  state_of(parameter_).zeroed_room = nullptr;
  remove_placement(parameter_, group_);
}

}  // namespace braid::detail
