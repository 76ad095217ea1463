#include <braid/data_parallel/distributed_sampler.h>
#include <braid/error.h>

#include "support/random.h"

#include <torch/serialize/archive.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace braid {

DistributedSampler::DistributedSampler(size_t size, const Group& group, const SamplerOptions& options)
    : size_(size), rank_(group.rank()), ranks_(group.size()), options_(options) {
  deal();
}

void DistributedSampler::reset(std::optional<size_t> new_size) {
  const bool used = std::exchange(drawn_, std::nullopt).has_value();
  if (!used && !new_size) return;
  if (used) ++options_.epoch;
  size_ = new_size.value_or(size_);
  deal();
}

std::optional<std::vector<size_t>> DistributedSampler::next(size_t batch_size) {
  if (batch_size == 0) throw UsageError("the sampler was asked for a batch of 0; give the loader a batch size");
  const size_t begin = std::min(drawn_.value_or(0), indices_.size());
  const size_t end = begin + std::min(batch_size, indices_.size() - begin);
  drawn_ = end;
  if (begin == end) return std::nullopt;
  return std::vector<size_t>(indices_.begin() + begin, indices_.begin() + end);
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(options_.epoch));
  archive.write("drawn", drawn_ ? c10::IValue(static_cast<int64_t>(*drawn_)) : c10::IValue());
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  archive.read("epoch", value);
  options_.epoch = value.toInt();
  archive.read("drawn", value);
  drawn_ = value.toOptional<int64_t>();
  deal();
}

void DistributedSampler::deal() {
  std::vector<size_t> order(size_);
  std::iota(order.begin(), order.end(), 0);
  if (options_.shuffle) {
    // Not std::shuffle, whose order differs between standard libraries.
    const uint64_t key = detail::random_bits(options_.seed, options_.epoch);
    for (size_t i = 1; i < size_; ++i) std::swap(order[i], order[detail::random_bits(key, i) % (i + 1)]);
  }

  size_t dealt = size_;
  if (options_.remainder == Remainder::Pad) dealt += (ranks_ - (size_ % ranks_)) % ranks_;
  if (options_.remainder == Remainder::Drop) dealt -= size_ % ranks_;
  indices_.clear();
  for (size_t i = rank_; i < dealt; i += ranks_) indices_.push_back(order[i % size_]);
}

}  // namespace braid
