#pragma once

#include <braid/data_parallel/data_parallel.h>

#include "autograd/backward_end.h"
#include "data_parallel/buckets.h"
#include "data_parallel/replicated_parameter.h"
#include "torch_internals/tensor.h"

#include <deque>
#include <unordered_set>

namespace braid::detail {

/// One rank's part in DDP. A step is a forward, which runs the buffer hooks, and a backward, which reduces the buckets
/// and waits for the hooks' futures. Autograd reports these events, or a schedule does.
class Replica : public std::enable_shared_from_this<Replica> {
 public:
  using Modules = std::vector<std::shared_ptr<torch::nn::Module>>;

  Replica(const Group& group, DataParallelOptions options);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  /// Takes in a part of the model, and gives it the values of rank 0. The call is collective.
  void add(const Modules& modules, Parameters parameters, NamedTensors buffers);

  const Parameters& parameters() const { return parameters_; }
  void set_synchronizing(bool synchronizing) { synchronizing_ = synchronizing; }
  bool synchronizing() const { return synchronizing_; }
  void set_weight(double weight);
  /// This rank's weight, for a synchronised batch norm's backward. The weight is then fixed until the reduction.
  double use_weight();
  bool is_joining() const { return update_ != nullptr; }
  void add_buffer_hook(BufferHook hook, HookPosition position);
  void join(const std::function<void()>& loop, const std::function<void()>& update);

  /// Runs a forward outside a schedule.
  void run(c10::function_ref<Outputs()> forward);

  /// Runs `forward` in the options' `compute_dtype`.
  Outputs compute(c10::function_ref<Outputs()> forward) const;

  // The events of a schedule, each of which may come once for every stage.
  void begin_step();
  void begin_pass(bool last);
  void end_step();

 private:
  /// What a rank is about to do that needs the others. Where they differ, the earliest in this list goes first.
  enum class Event : uint8_t { WaitForHooks, Evaluate, Forward, Reduce, Finish };

  struct Share {
    double scale = 1;  // Multiplies this rank's gradients, so that their plain mean is the weighted one.
    int root = 0;      // The first rank that ran backward, whose buffers the others take.
  };

  /// The buckets of the parameters that are `cut_over` one token axis, or over none.
  struct BucketSet {
    Group cut_over;
    Buckets buckets;
  };

  Buckets& buckets_for(const Group& cut_over);
  void add_parameter(const Parameter& parameter, bool sparse, Buckets& buckets);
  void refuse_token_axes(std::string_view call, std::string_view fix) const;
  void start_buckets();
  bool buckets_started() const { return bucket_sets_.front().buckets.started(); }
  void abandon_buckets();

  void watch_output(const at::Tensor& output);
  void on_backward();
  void on_backward_end(bool intact);
  void recover();
  void begin_backward();
  void end_backward();
  void finish_reduction();

  void between_buffer_hooks(Event event, c10::function_ref<void()> forward);
  void end_forwards();
  void run_buffer_hooks(HookPosition now);
  void wait_for_buffer_hooks(size_t kept = 0);

  void announce(Event mine);
  Event vote(Event mine);
  void stand_in(Event event);
  bool has_unreduced_gradients() const;

  const DataParallelOptions options_;
  const Group group_;
  Modules modules_;
  Parameters parameters_;
  NamedTensors buffers_;
  std::unordered_set<TensorId> known_;
  std::deque<BucketSet> bucket_sets_;
  std::deque<ReplicatedParameter> replicated_;
  BackwardEnd backward_end_{[this](bool intact) { on_backward_end(intact); }};

  std::vector<std::pair<BufferHook, HookPosition>> buffer_hooks_;
  std::vector<Future> pending_;

  bool synchronizing_ = true;
  bool forwarded_ = false;  // Whether any forward went through the wrapper.
  bool in_backward_ = false;
  bool unreduced_ = false;  // Whether a backward has run since the last reduction.
  std::optional<double> weight_;
  bool weight_used_ = false;
  Share share_;
  const std::function<void()>* update_ = nullptr;  // Set inside a join.

  bool in_schedule_ = false;
  bool last_pass_ = false;
  bool after_hooks_due_ = false;
};

}  // namespace braid::detail
