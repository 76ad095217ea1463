#pragma once

#include <braid/data_parallel/data_parallel.h>

#include "data_parallel/drift_check.h"

#include <cstdint>
#include <vector>

namespace braid::detail {

/// Keeps gradients in flat buckets, and reduces each over the ranks as soon as it is complete.
///
/// Buckets are sent in a fixed order, so the ranks issue the same collectives whatever their graphs are. That a bucket
/// is complete is a guess, from how often each gradient has arrived in earlier reductions: a nested backward may add to
/// a gradient at any time. So a bucket that is sent is taken away from its parameters, and what arrives after that is
/// reduced on its own at the end. A wrong guess costs time, and never changes the result.
///
/// A gradient that has only some rows never enters a bucket: the ranks exchange such rows at the end. A parameter that
/// is expected to get only those has no place in a bucket either. That too is a guess, which each reduction corrects.
class Buckets {
 public:
  Buckets(Group group, const DataParallelOptions& options);

  const Group& group() const { return group_; }

  /// Takes in the next parameter, and returns its index. `sparse` says whether its gradient is expected to be sparse.
  size_t add(const Parameter& parameter, bool sparse) {
    slots_.push_back({.parameter = parameter, .form = sparse ? Form::Rows : Form::Unknown});
    return slots_.size() - 1;
  }

  /// Begins a reduction, in which this rank's gradients are multiplied by `scale`.
  void start(double scale);
  bool started() const { return started_; }

  /// The place of parameter `index` in its bucket, zeroed, so that a product can make the gradient there and `arrive`
  /// need not copy it. Undefined if that place is in use or does not suit a product on the CPU.
  at::Tensor zeroed_room(size_t index) const;

  /// Backward has added to the gradient of parameter `index`. If that `counts` towards the reduction, the buckets that
  /// it completes are sent.
  void arrive(size_t index, bool counts);

  /// Sends the other buckets, and gives each parameter its reduced gradient, or none if no rank has one.
  void finish();

  /// Ends a reduction that was interrupted, if there is one. The gradients that were sent are lost.
  void abandon();

 private:
  /// The gradients that a parameter has had on any rank: none yet, only rows, or a dense one at least once.
  enum class Form : uint8_t { Unknown, Rows, Dense };

  struct Slot {
    Parameter parameter;
    Form form = Form::Unknown;
    at::Tensor view;     // Undefined for a parameter that is frozen, or gets only rows.
    at::Tensor reduced;  // The alias of `view` that the last reduction made the gradient.
    size_t bucket = 0;
    int arrivals = 0;
    int expected = 1;
    bool sent = false;  // Whether the bucket held a gradient of this rank's when it was sent.
  };
  struct Bucket {
    GradientBucket contents;
    std::vector<size_t> slots;
    size_t incomplete = 0;  // The number of slots that expect more.
  };

  /// The greatest over the ranks says what became of a parameter's gradient in a reduction.
  enum Fate : uint8_t { None, Sent, Late, HasRows };

  static bool fits(const Slot& slot);
  void lay_out();
  void allocate(Bucket& bucket);
  void send_next();
  at::Tensor own_fates() const;
  /// Takes the rows from the parameters that have some on any rank, and returns each slot's reduced rows. `fates` then
  /// says what became of the dense gradients.
  Tensors reduce_rows(at::Tensor& fates);
  void set_form(Slot& slot, Form form);
  void add_late_gradients(const std::vector<size_t>& slots);

  Group group_;
  DataParallelOptions options_;
  DriftCheck drift_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  int64_t step_ = 0;
  bool guessing_ = true;   // No reduction has ended since `lay_out`.
  bool outdated_ = false;  // A parameter is to enter the buckets, or to leave them.

  bool started_ = false;
  double scale_ = 1;
  std::vector<Future> sent_;  // For the first buckets.
};

}  // namespace braid::detail
