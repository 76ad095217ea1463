#pragma once

/// \file
/// A sampler that gives each rank its own share of a `torch::data` data set.

#include <braid/comm/group.h>

#include <torch/data/samplers/base.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace braid {

/// What becomes of the samples that are left when the ranks do not divide their number.
enum class Remainder : uint8_t {
  Pad,   ///< The epoch's first samples are repeated, so that all ranks get equally many.
  Drop,  ///< The remaining samples are left out of this epoch.
  Keep,  ///< The first ranks get one more, so every sample comes exactly once. See `DataParallel::join`.
};

/// The settings of `DistributedSampler`.
struct SamplerOptions {
  bool shuffle = true;  ///< Whether each epoch has a new random order. Otherwise samples come in index order.
  uint64_t seed = 0;    ///< Seeds the shuffle. Every rank must give the same seed.
  int64_t epoch = 0;    ///< The epoch to start from.
  Remainder remainder = Remainder::Pad;  ///< What happens if the ranks do not divide the number of samples.
};

/// A sampler for `torch::data` that deals an epoch's samples to the ranks in turn. The order depends only on the seed
/// and the epoch, so N ranks with batches of B together draw the batches of one process with batches of N × B.
/// Each pass over the loader is the next epoch. The sampler does not communicate.
class DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  /// A sampler for a data set of `size` samples, which the ranks of `group` share.
  DistributedSampler(size_t size, const Group& group, const SamplerOptions& options = {});

  /// Starts the next epoch, unless no sample has been drawn from the present epoch.
  void reset(std::optional<size_t> new_size = std::nullopt) override;
  /// Returns the indices of this rank's next batch, or nothing when the epoch has ended. The last batch may be short.
  std::optional<std::vector<size_t>> next(size_t batch_size) override;

  /// Saves the epoch, and this rank's place in the epoch.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Continues from the place that `save` wrote.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  void deal();

  size_t size_;
  size_t rank_;
  size_t ranks_;
  SamplerOptions options_;
  std::vector<size_t> indices_;
  std::optional<size_t> drawn_;  // Empty until the epoch's first `next`.
};

}  // namespace braid
