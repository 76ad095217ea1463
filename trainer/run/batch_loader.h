#pragma once

#include "job/batches.h"

#include <exception>
#include <optional>

namespace braid::train {

/// This rank's part of a global batch, on its device.
struct LoadedBatch {
  std::vector<Batch> microbatches;
  int64_t targets = 0;  ///< The valid targets of the whole global batch.
  int64_t tokens = 0;   ///< Its inputs that are not padding.
};

/// Reads batches, copies them to the rank's device and counts their targets, one batch ahead if it is asked to.
class BatchLoader {
 public:
  /// `job` and `samples` must outlive the loader.
  BatchLoader(const Job& job, const data::Mixture& samples, Group data_ranks)
      : job_(job), samples_(samples), data_ranks_(std::move(data_ranks)) {}

  /// Reads this rank's part of `batch`, unless it has done so. The call is not collective. It throws an error of
  /// reading, also one that `prefetch` has met.
  void read(Range batch);

  /// Reads `batch`, and starts to copy and to count it. The call is collective, but waits for no other rank and not for
  /// the device. It keeps an error of reading for `read` and `take`.
  void prefetch(Range batch);

  /// Returns `batch`, ready for use on the current stream. The call is collective.
  LoadedBatch take(Range batch);

 private:
  struct Next {
    Range batch;
    Microbatches own;
    std::exception_ptr error;
    at::Tensor counts;  // The targets and the padding. Defined once the copy and the count have started.
    Future ready;
  };

  Next& next(Range batch);

  const Job& job_;
  const data::Mixture& samples_;
  Group data_ranks_;
  std::optional<Next> next_;
};

}  // namespace braid::train
