#include "job/batches.h"

#include <braid/nn/dropout.h>
#include <braid/ops/ops.h>

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::train {
namespace {

/// A microbatch's samples among `all`. In reproducible mode, all layouts make the same cuts.
Range microbatch_samples(const Job& job, int64_t all, int index, const Group& data_ranks) {
  if (job.config.training.reproducible) {
    const int64_t size = job.layout.microbatch;
    const int64_t start = ((int64_t{index} * data_ranks.size()) + data_ranks.rank()) * size;
    return {start, std::clamp<int64_t>(all - start, 0, size)};
  }
  const Range share = even_part(all, data_ranks.rank(), data_ranks.size());
  const Range part = even_part(share.length, index, job.layout.microbatches);
  return {share.start + part.start, part.length};
}

std::span<int64_t> elements_of(const at::Tensor& rows) {
  return {rows.data_ptr<int64_t>(), static_cast<size_t>(rows.numel())};
}

}  // namespace

Batch read_batch(const Job& job, const data::Samples& samples, Range range) {
  const int64_t length = job.config.training.seq_len;
  const at::Tensor rows = at::empty({range.length, length + 1}, at::kLong);
  const at::Tensor mask = at::empty_like(rows);
  samples.read(range.start, elements_of(rows), elements_of(mask));
  Batch batch{.inputs = {rows.narrow(1, 0, length).contiguous()}};
  batch.named[kTargets] = rows.masked_fill(mask == 0, ops::kIgnoreIndex).narrow(1, 1, length).contiguous();
  if (job.model.decoder.has_dropout())
    batch.named[kSampleKeys] = sample_keys(job.config.job.seed, range.start, range.length);
  return batch;
}

std::vector<Batch> read_microbatches(const Job& job, const data::Samples& samples, Range global,
                                     const Group& data_ranks) {
  std::vector<Batch> microbatches;
  for (int index = 0; index < job.layout.microbatches; ++index) {
    const Range own = microbatch_samples(job, global.length, index, data_ranks);
    // A rank that is short of samples must still join every collective, so it runs one that counts for nothing.
    const Range read = own.length > 0 ? Range{global.start + own.start, own.length} : Range{global.start, 1};
    const Batch& batch = microbatches.emplace_back(read_batch(job, samples, read));
    if (own.length == 0) batch.named.at(kTargets).fill_(ops::kIgnoreIndex);
  }
  return microbatches;
}

int64_t valid_targets(const Batch& batch) {
  return batch.named.at(kTargets).ne(ops::kIgnoreIndex).sum().item<int64_t>();
}

}  // namespace braid::train
