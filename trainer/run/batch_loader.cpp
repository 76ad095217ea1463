#include "run/batch_loader.h"

#include <braid/nn/device.h>

#include <ATen/ATen.h>

namespace braid::train {
namespace {

Future start_copy(std::vector<Batch>& microbatches, at::Device device) {
  std::vector<at::Tensor*> places;
  for (Batch& microbatch : microbatches) {
    for (at::Tensor& input : microbatch.inputs) places.push_back(&input);
    for (auto& [name, tensor] : microbatch.named) places.push_back(&tensor);
  }
  Tensors tensors;
  for (const at::Tensor* place : places) tensors.push_back(*place);
  Future copied = copy_async(tensors, device);
  for (size_t i = 0; i < places.size(); ++i) *places[i] = tensors[i];
  return copied;
}

}  // namespace

BatchLoader::Next& BatchLoader::next(Range batch) {
  if (next_ && next_->batch.start == batch.start && next_->batch.length == batch.length) return *next_;
  Next& next = next_.emplace(Next{batch});
  try {
    next.microbatches = read_microbatches(job_, samples_, batch, data_ranks_);
  } catch (const std::exception&) {
    next.error = std::current_exception();
  }
  return next;
}

void BatchLoader::read(Range batch) {
  if (const std::exception_ptr error = next(batch).error) std::rethrow_exception(error);
}

void BatchLoader::prefetch(Range batch) {
  Next& next = this->next(batch);
  if (next.targets.defined()) return;
  int64_t own = 0;
  for (const Batch& microbatch : next.microbatches) own += valid_targets(microbatch);
  next.targets = at::tensor(own);
  next.ready = Future::all({data_ranks_.all_reduce(next.targets), start_copy(next.microbatches, data_ranks_.device())});
}

LoadedBatch BatchLoader::take(Range batch) {
  read(batch);
  prefetch(batch);
  Next taken = std::move(next(batch));
  next_.reset();
  taken.ready.wait();
  return {std::move(taken.microbatches), taken.targets.item<int64_t>()};
}

}  // namespace braid::train
