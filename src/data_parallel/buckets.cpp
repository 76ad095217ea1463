#include "data_parallel/buckets.h"

#include <braid/error.h>

#include "comm/static_graph.h"
#include "data_parallel/sparse_gradients.h"
#include "nn/parameter_state.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

namespace braid::detail {
namespace {

at::Tensor real_form(const at::Tensor& tensor) { return tensor.is_complex() ? at::view_as_real(tensor) : tensor; }

// A rank without weight may hold anything, such as the NaN of a mean over nothing.
void scale_gradient(const at::Tensor& gradient, double scale) {
  if (scale == 0) {
    gradient.zero_();
  } else if (scale != 1) {
    gradient.mul_(scale);
  }
}

// The alias is no view to autograd, which would refuse the `detach_` in `zero_grad`.
void make_gradient(const Parameter& parameter, const at::Tensor& view) {
  parameter.local().mutable_grad() = view.variable_data();
}

// Returns whether the parameter has a gradient. One that has only some rows stays where it is, and does not count.
bool move_gradient(const Parameter& parameter, const at::Tensor& view) {
  const at::Tensor& gradient = parameter.local().grad();
  if (!gradient.defined() || has_rows(gradient)) return false;
  if (gradient.requires_grad()) refuse_gradient_with_graph(parameter);
  if (gradient.is_sparse()) {
    view.zero_().add_(gradient);
  } else if (gradient.is_alias_of(view)) {
    return true;
  } else {
    view.copy_(gradient);
  }
  make_gradient(parameter, view);
  return true;
}

}  // namespace

Buckets::Buckets(Group group, const DataParallelOptions& options) : group_(std::move(group)), options_(options) {
  if (options_.gradient_hook) return;
  options_.gradient_hook = [reduce = options.reduce](const GradientBucket& bucket) {
    return bucket.group.all_reduce(bucket.flat, reduce);
  };
}

// A parameter may have been frozen, thawed, cast or moved since its bucket was made.
bool Buckets::fits(const Slot& slot) {
  const at::Tensor& box = slot.parameter.local();
  if (!slot.view.defined()) return !box.requires_grad() || slot.form == Form::Rows;
  return box.requires_grad() && slot.view.scalar_type() == gradient_dtype(slot.parameter) &&
         slot.view.device() == box.device() && slot.view.sizes() == box.sizes();
}

void Buckets::lay_out() {
  buckets_.clear();
  guessing_ = true;
  outdated_ = false;
  std::vector<int64_t> bytes;
  for (size_t index = slots_.size(); index-- > 0;) {
    Slot& slot = slots_[index] = {.parameter = slots_[index].parameter, .form = slots_[index].form};
    const at::Tensor& tensor = slot.parameter.local();
    if (!tensor.requires_grad() || slot.form == Form::Rows) continue;

    const at::ScalarType dtype = gradient_dtype(slot.parameter);
    const auto latest = std::ranges::find_if(buckets_.rbegin(), buckets_.rend(), [&](const Bucket& bucket) {
      const Parameter& member = bucket.contents.parameters.front();
      return gradient_dtype(member) == dtype && member.local().device() == tensor.device();
    });
    slot.bucket = buckets_.rend() - latest - 1;
    const auto size = tensor.numel() * static_cast<int64_t>(c10::elementSize(dtype));
    if (latest == buckets_.rend() || bytes[slot.bucket] + size > options_.bucket_bytes) {
      slot.bucket = buckets_.size();
      buckets_.push_back({.contents = {.group = group_}});
      bytes.push_back(0);
    }
    bytes[slot.bucket] += size;
    buckets_[slot.bucket].slots.push_back(index);
    buckets_[slot.bucket].contents.parameters.push_back(slot.parameter);
  }
  for (Bucket& bucket : buckets_) allocate(bucket);
}

void Buckets::allocate(Bucket& bucket) {
  int64_t size = 0;
  for (const Parameter& parameter : bucket.contents.parameters) size += parameter.local().numel();
  const Parameter& first = bucket.contents.parameters.front();
  const at::Tensor flat = at::empty({size}, first.local().options().dtype(gradient_dtype(first)));
  bucket.contents.flat = real_form(flat).view(-1);

  int64_t offset = 0;
  for (const size_t index : bucket.slots) {
    // Autograd and the optimisers are fastest on a gradient that has its parameter's strides.
    const at::Tensor& tensor = slots_[index].parameter.local();
    slots_[index].view = tensor.is_non_overlapping_and_dense()
                             ? flat.as_strided(tensor.sizes(), tensor.strides(), offset)
                             : flat.narrow(0, offset, tensor.numel()).view(tensor.sizes());
    bucket.contents.gradients.push_back(real_form(slots_[index].view));
    offset += tensor.numel();
  }
}

void Buckets::start(double scale) {
  if (outdated_ || !std::ranges::all_of(slots_, fits)) lay_out();
  for (Slot& slot : slots_) slot.arrivals = 0;
  for (Bucket& bucket : buckets_) {
    bucket.contents.step = step_;
    bucket.incomplete = std::ranges::count_if(bucket.slots, [&](size_t index) { return slots_[index].expected > 0; });
  }
  started_ = true;
  scale_ = scale;
}

at::Tensor Buckets::zeroed_room(size_t index) const {
  const Slot& slot = slots_[index];
  // This backward may still need the last gradient, if the program has kept that for its loss.
  const bool is_kept = slot.reduced.defined() && slot.reduced.use_count() > 1;
  const bool is_free = slot.view.defined() && fits(slot) && slot.bucket >= sent_.size() && !is_kept;
  return is_free && slot.view.is_cpu() && slot.view.is_contiguous() ? slot.view.variable_data().zero_() : at::Tensor();
}

void Buckets::arrive(size_t index, bool counts) {
  const at::NoGradGuard no_grad;
  Slot& slot = slots_[index];
  if (!slot.view.defined() || !fits(slot)) return;
  if (slot.bucket >= sent_.size()) move_gradient(slot.parameter, slot.view);
  if (!started_ || !counts) return;

  if (++slot.arrivals == slot.expected) --buckets_[slot.bucket].incomplete;
  while (sent_.size() < buckets_.size() && buckets_[sent_.size()].incomplete == 0) send_next();
}

void Buckets::send_next() {
  const Bucket& bucket = buckets_[sent_.size()];
  for (const size_t index : bucket.slots) {
    Slot& slot = slots_[index];
    slot.sent = move_gradient(slot.parameter, slot.view);
    if (slot.sent) slot.parameter.local().mutable_grad().reset();
    if (!slot.sent) slot.view.zero_();
  }
  scale_gradient(bucket.contents.flat, scale_);
  sent_.push_back(options_.gradient_hook(bucket.contents));
}

at::Tensor Buckets::own_fates() const {
  at::Tensor fates = at::zeros({std::ssize(slots_)}, at::kByte);
  auto* const fate = fates.mutable_data_ptr<uint8_t>();
  for (size_t i = 0; i < slots_.size(); ++i) {
    const at::Tensor& box = slots_[i].parameter.local();
    if (!box.requires_grad()) continue;
    fate[i] = slots_[i].sent ? Sent : None;
    if (box.grad().defined()) fate[i] = has_rows(box.grad()) ? HasRows : Late;
  }
  return fates;
}

Tensors Buckets::reduce_rows(at::Tensor& fates) {
  std::vector<size_t> sparse;
  Parameters parameters;
  Tensors gradients;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (fates.const_data_ptr<uint8_t>()[i] != HasRows) continue;
    sparse.push_back(i);
    at::Tensor& gradient = parameters.emplace_back(slots_[i].parameter).local().mutable_grad();
    gradients.push_back(has_rows(gradient) ? std::exchange(gradient, {}) : at::Tensor());
  }
  Tensors rows(slots_.size());
  if (sparse.empty()) return rows;
  fates = own_fates();
  const Future agreed = group_.all_reduce(fates, Reduce::Max);
  const double ranks = options_.reduce == Reduce::Mean ? group_.size() : 1;
  gradients = sum_rows(parameters, std::move(gradients), scale_ / ranks, group_);
  for (size_t i = 0; i < sparse.size(); ++i) rows[sparse[i]] = gradients[i];
  agreed.wait();
  return rows;
}

void Buckets::set_form(Slot& slot, Form form) {
  if (slot.form == Form::Dense) return;
  outdated_ |= (slot.form == Form::Rows) != (form == Form::Rows);
  slot.form = form;
  // Until the next layout gives the parameter a place in a bucket.
  if (form == Form::Dense && !slot.view.defined())
    slot.view = at::zeros_like(slot.parameter.local(), gradient_dtype(slot.parameter));
}

void Buckets::finish() {
  const at::NoGradGuard no_grad;
  while (sent_.size() < buckets_.size()) send_next();

  at::Tensor fates = own_fates();
  Tensors maxima;
  // The first reduction of a layout is unlike the later ones, which know how often each gradient arrives.
  if (guessing_ || !StaticGraph::recall(fmt::format("the gradients for '{}'", group_.name()), fates, fates))
    maxima.push_back(fates);
  Parameters parameters;
  for (const Slot& slot : slots_) parameters.push_back(slot.parameter);
  const at::Tensor fingerprints = options_.check_replicas ? drift_.sample(parameters, group_) : at::Tensor();
  if (fingerprints.defined()) maxima.push_back(fingerprints);
  if (!trainable(parameters).empty() && !maxima.empty()) sent_.push_back(group_.all_reduce(maxima, Reduce::Max));
  started_ = false;
  ++step_;
  Future::all(std::exchange(sent_, {})).wait();

  const Tensors rows = reduce_rows(fates);
  const auto* const fate = fates.const_data_ptr<uint8_t>();
  std::vector<size_t> late;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (fate[i] != None || rows[i].defined()) set_form(slots_[i], fate[i] == None ? Form::Rows : Form::Dense);
    if (fate[i] == Late) late.push_back(i);
  }
  if (!late.empty()) add_late_gradients(late);

  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (fate[i] != None) make_gradient(slot.parameter, rows[i].defined() ? slot.view.add_(rows[i]) : slot.view);
    slot.reduced = slot.parameter.local().grad();
    if (fate[i] == None && rows[i].defined()) slot.parameter.local().mutable_grad() = rows[i];
    slot.expected = std::max({guessing_ ? 0 : slot.expected, slot.arrivals, fate[i] == None ? 0 : 1});
  }
  guessing_ = false;
  if (fingerprints.defined()) drift_.check(fingerprints, group_);
}

void Buckets::add_late_gradients(const std::vector<size_t>& slots) {
  Tensors terms;
  for (const size_t index : slots) {
    const at::Tensor term = at::zeros_like(slots_[index].view);
    move_gradient(slots_[index].parameter, term);
    scale_gradient(term, scale_);
    terms.push_back(real_form(term));
  }
  group_.all_reduce(terms, options_.reduce).wait();
  for (size_t i = 0; i < slots.size(); ++i) real_form(slots_[slots[i]].view).add_(terms[i]);
}

void Buckets::abandon() {
  const at::NoGradGuard no_grad;
  started_ = false;
  Future::all(std::exchange(sent_, {})).wait();
}

}  // namespace braid::detail
