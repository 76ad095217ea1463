#include "nn/residence.h"

#include <braid/error.h>

#include "nn/parameter_state.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace braid::detail {

namespace {

constexpr std::string_view kIsHidden = "is trained by another rank of the pipeline";

thread_local uint64_t reveals = 0;

}  // namespace

// FSDP's shards can be used only through their layer, which checks the residence.
void hide(const Parameter& parameter) {
  ParameterState& state = state_of(parameter);
  if (std::exchange(state.residence, Residence::Elsewhere) == Residence::Elsewhere || state.fully_sharded) return;
  const at::Storage nothing = throwing_placeholder(parameter.local(), hidden_message(parameter)).storage();
  if (!state.working_storage) set_storage(parameter.tensor(), nothing);
  set_storage(parameter.local(), nothing);
}

void reveal(const Parameter& parameter) {
  ParameterState& state = state_of(parameter);
  if (state.residence != Residence::Elsewhere) return;
  state.residence = Residence::Everywhere;
  ++reveals;
  if (state.fully_sharded) return;
  const at::Tensor memory = at::empty_like(parameter.local());
  if (!state.working_storage) parameter.tensor().set_data(memory);
  parameter.local().set_data(memory);
}

uint64_t reveal_count() { return reveals; }

bool is_remote(const at::Tensor& tensor) {
  const ParameterState* const state = find_state(tensor);
  if (state == nullptr || state->residence == Residence::Here) return false;
  return state->residence == Residence::Elsewhere || !state->remote_pipeline.expired();
}

std::string hidden_message(const Parameter& parameter) {
  return fmt::format(
      "parameter '{}' {}, so this rank does not have its value. To save, clone "
      "or run the whole model, copy it into a plain module with braid::gather_model. For an L1 or L2 penalty, use the "
      "optimiser's weight decay, or call backward on a penalty over Pipeline::parameters() after the step. To tie a "
      "weight, register it in the modules of both stages",
      parameter.name(), kIsHidden);
}

void rethrow_if_hidden(const c10::Error& error) {
  if (error.msg().find(kIsHidden) != std::string::npos) throw UsageError("{}", error.msg());
}

}  // namespace braid::detail
