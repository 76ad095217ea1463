#include "run/batch_loader.h"

#include <braid/nn/device.h>

#include <ATen/ATen.h>

namespace braid::train {
namespace {

Future start_copy(std::vector<Batch>& microbatches, at::Device device) {
  std::vector<at::Tensor*> places;
  for (Batch& microbatch : microbatches) {
    for (at::Tensor& input : microbatch.inputs) places.push_back(&input);
    for (auto& [name, tensor] : microbatch.named) {
      if (name != kPositions) places.push_back(&tensor);  // The host reads the positions, and would wait for a GPU.
    }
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
    next.own = read_microbatches(job_, samples_, batch, data_ranks_);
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
  if (next.counts.defined()) return;
  int64_t targets = 0;
  for (const Batch& microbatch : next.own.batches) targets += valid_targets(microbatch);
  next.counts = at::tensor({targets, next.own.padding});
  next.ready = Future::all({data_ranks_.all_reduce(next.counts), start_copy(next.own.batches, data_ranks_.device())});
}

LoadedBatch BatchLoader::take(Range batch) {
  read(batch);
  prefetch(batch);
  Next taken = std::move(next(batch));
  next_.reset();
  taken.ready.wait();
  const auto counts = taken.counts.accessor<int64_t, 1>();
  return {std::move(taken.own.batches), counts[0], (batch.length * job_.config.training.seq_len) - counts[1]};
}

}  // namespace braid::train
