#include "nn/new_tensors.h"

#include "torch_internals/tensor.h"

#include <ATen/core/function_schema.h>

#include <utility>

namespace braid::detail {
namespace {

thread_local NewTensors* innermost_observer = nullptr;

}  // namespace

NewTensors::NewTensors()
    : outer_(std::exchange(innermost_observer, this)),
      callback_(at::addThreadLocalCallback(
          at::RecordFunctionCallback(nullptr, note_results).needsOutputs(true).scopes({at::RecordScope::FUNCTION}))) {}

NewTensors::~NewTensors() {
  at::removeCallback(callback_);
  innermost_observer = outer_;
}

bool NewTensors::contains(const at::Tensor& tensor) const {
  return tensor.has_storage() && storages_.contains(storage_id(tensor));
}

void NewTensors::note_results(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  const auto schema = call.operator_schema();
  for (size_t i = 0; schema && i < std::min(call.outputs().size(), schema->returns().size()); ++i) {
    const c10::IValue& result = call.outputs()[i];
    // An in-place operator or a view returns memory that it was given.
    if (!result.isTensor() || !result.toTensor().has_storage() || schema->returns()[i].alias_info() != nullptr)
      continue;
    for (NewTensors* observer = innermost_observer; observer != nullptr; observer = observer->outer_) {
      observer->storages_.insert(storage_id(result.toTensor()));
    }
  }
}

}  // namespace braid::detail
