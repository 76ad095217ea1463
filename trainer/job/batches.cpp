#include "job/batches.h"

#include <braid/models/router.h>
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

at::Tensor stack_rows(const std::vector<data::Sample>& samples, std::vector<int64_t> data::Sample::* member) {
  const at::Tensor rows = at::empty({std::ssize(samples), std::ssize(samples.front().*member)}, at::kLong);
  auto* next = rows.data_ptr<int64_t>();
  for (const data::Sample& sample : samples) next = std::ranges::copy(sample.*member, next).out;
  return rows;
}

at::Tensor token_numbers(const std::vector<data::Sample>& samples, int64_t first_sample) {
  const int64_t length = std::ssize(samples.front().inputs);
  const at::Tensor numbers =
      at::arange(std::ssize(samples) * length).view({-1, length}) + (1 + (first_sample * length));
  for (int64_t row = 0; row < std::ssize(samples); ++row) numbers[row].slice(0, length - samples[row].padding).zero_();
  return numbers;
}

}  // namespace

Batch read_batch(const Job& job, const data::Mixture& samples, Range range, int64_t* padding) {
  std::vector<data::Sample> rows;
  for (int64_t row = 0; row < range.length; ++row) {
    rows.push_back(samples.read(range.start + row));
    std::ranges::replace(rows.back().targets, data::Sample::kNoTarget, ops::kIgnoreIndex);
    if (padding != nullptr) *padding += rows.back().padding;
  }
  Batch batch{.inputs = {stack_rows(rows, &data::Sample::inputs)}};
  batch.named[kTargets] = stack_rows(rows, &data::Sample::targets);
  if (!rows.front().positions.empty()) batch.named[kPositions] = stack_rows(rows, &data::Sample::positions);
  if (job.model.decoder.experts) batch.named[kTokenMask] = token_numbers(rows, range.start);
  if (job.model.decoder.has_dropout() || job.config.lora.dropout > 0)
    batch.named[kSampleKeys] = sample_keys(job.config.job.seed, range.start, range.length);
  return batch;
}

Microbatches read_microbatches(const Job& job, const data::Mixture& samples, Range global, const Group& data_ranks) {
  Microbatches read;
  for (int index = 0; index < job.layout.microbatches; ++index) {
    const Range own = microbatch_samples(job, global.length, index, data_ranks);
    if (own.length > 0) {
      read.batches.push_back(read_batch(job, samples, {global.start + own.start, own.length}, &read.padding));
    } else {
      // A rank that is short of samples must still join every collective, so it runs one that counts for nothing.
      read.batches.push_back(read_batch(job, samples, {global.start, 1}));
      read.batches.back().named.at(kTargets).fill_(ops::kIgnoreIndex);
      if (job.model.decoder.experts) read.batches.back().named.at(kTokenMask).zero_();
    }
  }
  return read;
}

int64_t valid_targets(const Batch& batch) {
  return batch.named.at(kTargets).ne(ops::kIgnoreIndex).sum().item<int64_t>();
}

}  // namespace braid::train
