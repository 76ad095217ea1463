#include "nn/residence.h"

#include <braid/error.h>

#include "nn/parameter_state.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace braid::detail {

namespace {

constexpr std::string_view kIsHidden = "is trained by another rank of the pipeline";

}  // namespace

// A parameter with a `local()` of its own can be used only through its layer, which checks the residence.
void hide(const Parameter& parameter) {
  ParameterState& state = state_of(parameter);
  if (std::exchange(state.residence, Residence::Elsewhere) == Residence::Elsewhere || state.local.defined()) return;
  set_storage(parameter.tensor(), throwing_placeholder(parameter.tensor(), hidden_message(parameter)).storage());
}

void reveal(const Parameter& parameter) {
  ParameterState& state = state_of(parameter);
  if (state.residence != Residence::Elsewhere) return;
  state.residence = Residence::Everywhere;
  if (!state.local.defined()) parameter.tensor().set_data(at::empty_like(parameter.tensor()));
}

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
