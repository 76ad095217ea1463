// Deals the CPU's attention kernel to threads.

#include "kernels/cpu/attention.h"
#include "ops/cpu_kernels.h"
#include "ops/dispatch.h"
#include "ops/plain.h"
#include "ops/segments.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <numeric>

namespace braid::ops::detail {
namespace {

at::Tensor readable_heads(const at::Tensor& heads) { return heads.stride(3) == 1 ? heads : heads.contiguous(); }

at::Tensor contiguous_if_defined(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

template <typename T>
cpu::Heads<T> heads_from(const at::Tensor& tensor, const Segment& segment, int64_t head) {
  if (!tensor.defined()) return {};
  return {elements_of(tensor) +
              (segment.row * tensor.stride(0) + segment.first * tensor.stride(1) + head * tensor.stride(2)),
          tensor.stride(1), tensor.stride(2)};
}

/// The queries of one segment, and its keys up to the last of those queries.
struct Part {
  Segment queries, keys;

  /// About how many scores one head has.
  int64_t scores(int64_t window) const { return queries.length * std::min(keys.length - queries.length / 2, window); }
};

/// The parts of an attention. Returns nothing if the kernel cannot compute that attention.
std::optional<std::vector<Part>> kernel_parts(const Qkv& qkv, const AttentionOptions& options) {
  auto segments = options.segments.defined() ? segment_runs(options.segments) : std::vector<Segment>();
  if (!segments) return std::nullopt;
  for (int64_t row = 0; !options.segments.defined() && row < qkv[1].size(0); ++row)
    segments->push_back({row, 0, qkv[1].size(1)});
  std::vector<Part> parts;
  for (const auto& [row, key, length] : *segments) {
    const int64_t first = std::max(key, options.query_offset);
    const int64_t end = std::min(key + length, options.query_offset + qkv[0].size(1));
    if (first < end) parts.push_back({{row, first - options.query_offset, end - first}, {row, key, end - key}});
  }
  return parts;
}

/// One attention, cut into tasks for the kernel. A task is a segment's query heads that share a key head. If that
/// would leave threads idle, a task is a single query head. Both cuts add the same terms in the same order. A thread
/// that is free takes the longest task that is left.
class AttentionTasks {
 public:
  AttentionTasks(const Qkv& qkv, const AttentionOptions& options, std::vector<Part> parts)
      : parts_(std::move(parts)),
        query_(readable_heads(qkv[0])),
        key_(readable_heads(qkv[1])),
        value_(readable_heads(qkv[2])),
        table_(contiguous_if_defined(options.rope_table)),
        kept_(contiguous_if_defined(options.dropout_mask)),
        window_(options.window > 0 ? std::min(options.window, key_.size(1)) : key_.size(1)),
        soft_cap_(static_cast<float>(options.soft_cap)),
        scale_(static_cast<float>(plain::score_scale(query_, options))),
        kept_scale_(static_cast<float>(1 / (1 - options.dropout))),
        heads_(query_.size(2)),
        sharing_(heads_ / key_.size(2)) {
    std::ranges::sort(parts_, std::greater(), [&](const Part& part) { return part.scores(window_); });
    task_heads_ = groups_keep_threads_busy() ? sharing_ : 1;
  }

  /// Fills `output`, and returns the normalisers that `backward` needs.
  at::Tensor forward(const at::Tensor& output) const {
    const auto normalisers = at::empty({query_.size(0), heads_, query_.size(1), 2}, at::kFloat);
    for_each([&](const cpu::Attention& problem, const Part& part, int64_t head) {
      cpu::attention(problem, heads_from<cpu::Target>(output, part.queries, head),
                     normalisers_from(normalisers, part.queries, head));
    });
    return normalisers;
  }

  /// Fills those of `grads` that are defined.
  void backward(const at::Tensor& grad, const at::Tensor& output, const at::Tensor& normalisers,
                const Qkv& grads) const {
    const auto grad_outputs = readable_heads(grad);
    const auto outputs = readable_heads(output);
    // Tasks that share a key head each write their own term of its gradients. Terms are added in float32.
    const int64_t tasks_of_a_key = sharing_ / task_heads_;
    Qkv terms = grads;
    for (const int i : {1, 2}) {
      if (!grads[i].defined() || sharing_ == 1 || (tasks_of_a_key == 1 && grads[i].scalar_type() == at::kFloat))
        continue;
      terms[i] = at::empty({key_.size(0), key_.size(1), heads_ / task_heads_, grads[i].size(3)}, at::kFloat);
    }
    for (const int i : {1, 2}) {
      if (terms[i].defined() && !parts_have_every_key()) terms[i].zero_();
    }
    const auto dense_normalisers = normalisers.contiguous();
    for_each([&](const cpu::Attention& problem, const Part& part, int64_t head) {
      cpu::attention_backward(problem, heads_from<cpu::Source>(outputs, part.queries, head),
                              normalisers_from(dense_normalisers, part.queries, head),
                              {heads_from<cpu::Source>(grad_outputs, part.queries, head),
                               heads_from<cpu::Target>(terms[0], part.queries, head),
                               heads_from<cpu::Target>(terms[1], part.keys, head / task_heads_),
                               heads_from<cpu::Target>(terms[2], part.keys, head / task_heads_)});
    });
    for (const int i : {1, 2}) {
      if (terms[i].is_same(grads[i])) continue;
      const auto by_task = terms[i].unflatten(2, {-1, tasks_of_a_key}).unbind(3);
      for (int64_t task = 1; task < tasks_of_a_key; ++task) by_task[0].add_(by_task[task]);
      grads[i].copy_(by_task[0]);
    }
  }

 private:
  static cpu::Normaliser* normalisers_from(const at::Tensor& all, const Segment& segment, int64_t head) {
    return static_cast<cpu::Normaliser*>(all.data_ptr()) + (segment.row * all.size(1) + head) * all.size(2) +
           segment.first;
  }

  bool parts_have_every_key() const {
    int64_t keys = 0;
    for (const Part& part : parts_) keys += part.keys.length;
    return keys == key_.size(0) * key_.size(1);
  }

  /// Whether tasks of whole groups of heads would end on all threads at nearly the same time.
  bool groups_keep_threads_busy() const {
    std::vector<int64_t> loads(at::get_num_threads());
    for (const Part& part : parts_) {
      for (int64_t group = 0; group < key_.size(2); ++group) *std::ranges::min_element(loads) += part.scores(window_);
    }
    const int64_t total = std::reduce(loads.begin(), loads.end());
    return std::ranges::max(loads) * std::ssize(loads) <= total + total / 8;
  }

  cpu::Attention problem_at(const Part& part, int64_t head) const {
    const auto& [queries, keys] = part;
    const int64_t rotated = table_.defined() ? table_.size(-1) : 0;
    const int64_t table_row = (table_.defined() && table_.dim() == 3 ? keys.row * key_.size(1) : 0) + keys.first;
    const int64_t first_weight =
        ((keys.row * heads_ + head) * query_.size(1) + queries.first) * key_.size(1) + keys.first;
    return {.queries = queries.length,
            .keys = keys.length,
            .row_queries = query_.size(1),
            .row_keys = key_.size(1),
            .head_dim = query_.size(3),
            .value_dim = value_.size(3),
            .heads = task_heads_,
            .rope_table = table_.defined() ? table_.const_data_ptr<float>() + table_row * rotated : nullptr,
            .rotated = rotated,
            .query = heads_from<cpu::Source>(query_, queries, head),
            .key = heads_from<cpu::Source>(key_, keys, head / sharing_),
            .value = heads_from<cpu::Source>(value_, keys, head / sharing_),
            .window = std::min(window_, keys.length),
            .scale = scale_,
            .soft_cap = soft_cap_,
            .kept = kept_.defined() ? kept_.const_data_ptr<bool>() + first_weight : nullptr,
            .kept_scale = kept_scale_,
            .arithmetic = arithmetic_for(query_.scalar_type())};
  }

  template <typename Body>
  void for_each(const Body& body) const {
    const int64_t per_part = heads_ / task_heads_;
    const int64_t tasks = std::ssize(parts_) * per_part;
    const int64_t threads = std::min<int64_t>(at::get_num_threads(), tasks);
    int64_t work = 0;
    for (const Part& part : parts_) work += part.scores(window_) * heads_ * query_.size(3);
    std::atomic<int64_t> next = 0;
    parallel_each(threads, at::ceil_div(work, threads), [&](int64_t /*thread*/) {
      for (int64_t task = next++; task < tasks; task = next++) {
        const Part& part = parts_[task / per_part];
        const int64_t head = task % per_part * task_heads_;
        body(problem_at(part, head), part, head);
      }
    });
  }

  std::vector<Part> parts_;
  at::Tensor query_, key_, value_, table_, kept_;
  int64_t window_;
  float soft_cap_;
  float scale_;
  float kept_scale_;
  int64_t heads_;
  int64_t sharing_;  // The number of query heads that share a key head.
  int64_t task_heads_ = 1;
};

}  // namespace

Forward CpuKernels::attention(const Qkv& qkv, const AttentionOptions& options) const {
  auto parts = kernel_parts(qkv, options);
  if (!parts) return Kernels::attention(qkv, options);
  const auto output = qkv[0].new_empty(with_width(qkv[0], qkv[2].size(3)));
  const auto normalisers = AttentionTasks(qkv, options, std::move(*parts)).forward(output);
  return {output, {normalisers}};
}

void CpuKernels::attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                                    const Forward& forward, const Qkv& grads) const {
  const auto parts = kernel_parts(qkv, options);
  if (!parts) return Kernels::attention_backward(grad, qkv, options, forward, grads);
  AttentionTasks(qkv, options, *parts).backward(grad, forward.output, forward.state[0], grads);
}

}  // namespace braid::ops::detail
