#pragma once

#include "data/samples.h"

#include <span>

namespace braid::data {

/// The order in which the samples of a run come from its sources, as a function of the cursor alone.
///
/// The sources are the leaves of a binary tree. Each node deals its samples to its two halves as evenly as their shares
/// allow. After any number of samples, each source has therefore had its share to within half a sample for each level.
struct Interleaving {
  /// `weights` are not negative, and one is positive.
  static Interleaving of(std::span<const double> weights);

  /// The source of the sample at `cursor`, which is not before `start`, and how many samples that source has given.
  std::pair<size_t, int64_t> locate(int64_t cursor) const;

  /// How many samples each source has given before `cursor`.
  std::vector<int64_t> taken_before(int64_t cursor) const;

  /// The fraction of the samples that a source gives.
  double share(size_t source) const;

  std::vector<int64_t> sums;   ///< 0, and then the running sum of the sources' shares, as whole numbers.
  int64_t start = 0;           ///< The cursor from which these shares hold.
  std::vector<int64_t> taken;  ///< How many samples each source had given by then.
};

/// An endless run of samples from one source or several. Each source goes through its own epochs.
class Mixture {
 public:
  explicit Mixture(Samples only) : Mixture({std::move(only)}, Interleaving::of(std::array{1.0})) {}

  /// The sources are parts of one `Tokens`.
  Mixture(std::vector<Samples> sources, Interleaving order) : sources_(std::move(sources)), order_(std::move(order)) {}

  const std::vector<Samples>& sources() const { return sources_; }
  const Interleaving& order() const { return order_; }
  void set_order(Interleaving order) { order_ = std::move(order); }

  const Tokens& tokens() const { return sources_.front().tokens(); }
  bool is_packed() const { return sources_.front().is_packed(); }
  void set_shift(int64_t shift);

  /// The tokens and the samples of all sources.
  int64_t token_count() const;
  int64_t sample_count() const;

  /// The samples of the sources that have a share.
  int64_t per_epoch() const;

  /// The sample at position `cursor` of the run.
  Sample read(int64_t cursor) const;

 private:
  std::vector<Samples> sources_;
  Interleaving order_;
};

}  // namespace braid::data
