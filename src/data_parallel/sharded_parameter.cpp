#include "data_parallel/sharded_parameter.h"

#include "nn/master_gradients.h"
#include "nn/stock_calls.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

#include <algorithm>

namespace braid::detail {
namespace {

void add_or_adopt(at::Tensor& sum, const at::Tensor& term, at::ScalarType dtype) {
  sum = sum.defined() ? sum.add_(term) : term.to(dtype);
}

int64_t sharded_dimension(at::IntArrayRef shape, int64_t ranks) {
  const auto with_padding = [ranks](int64_t rows) {
    return static_cast<double>(at::round_up(rows, ranks)) / static_cast<double>(rows);
  };
  constexpr double kTolerable = 1.125;
  const bool is_stack = shape.size() == 3 && c10::multiply_integers(shape) > 0;
  return is_stack && with_padding(shape[0]) > std::max(kTolerable, with_padding(shape[1])) ? 1 : 0;
}

}  // namespace

ShardedParameter::ShardedParameter(Parameter parameter, const DataAxes& axes)
    : parameter_(std::move(parameter)), ranks_(axes.shard.size()) {
  const at::Tensor& tensor = parameter_.tensor();
  if (state_of(parameter_).local.defined()) follow_freezing(parameter_);
  const at::Tensor values = at::atleast_1d(parameter_.local().variable_data());
  const int64_t dim = sharded_dimension(values.sizes(), ranks_);
  if (dim > 0) runs_ = values.size(0);
  const int64_t rows = values.size(dim);
  const int64_t share = at::ceil_div(rows, ranks_);
  const int64_t first = std::min(axes.shard.rank() * share, rows);
  at::Tensor kept = values.slice(dim, first, first + share);
  if (tensor.dim() == 0 && axes.shard.rank() == 0) kept = kept.squeeze(0);

  run_length_ = share * c10::multiply_integers(values.sizes().slice(dim + 1));
  // Padding between runs would keep the shard and the whole from being contiguous.
  shard_ = ranks_ == 1 ? values.contiguous().view(-1)
                       : at::zeros({runs_ > 1 ? kept.numel() : run_length_}, values.options());
  const at::Tensor local = unpadded(shard_, kept.sizes()).requires_grad_(tensor.requires_grad());
  if (ranks_ > 1 && parameter_.has_value()) local.variable_data().copy_(kept);
  // So an update of the shard shows that a gathered copy, or a graph that has saved it, is out of date.
  share_version(local, tensor);

  const at::ScalarType dtype = tensor.scalar_type();
  const bool resident = ranks_ == 1 && dtype == values.scalar_type();
  whole_ =
      resident ? shard_ : at::empty({runs_ > 1 ? values.numel() : ranks_ * run_length_}, values.options().dtype(dtype));
  tensor.set_data(unpadded(whole_, tensor.sizes()));
  placeholder_ = throwing_placeholder(
      tensor, fmt::format("parameter '{}' is sharded; call its module through the braid::Layer, give the optimiser or "
                          "a penalty braid::local_tensors of the parameters, clip with braid::clip_gradient_norm, and "
                          "copy whole values into a plain module with braid::gather_model",
                          parameter_.name()));
  tensor.mutable_grad() = placeholder_;
  free();

  keep_box(parameter_, local, dim, first);
  add_placement(parameter_, {.group = axes.replicate});
  add_placement(parameter_, {.group = axes.shard, .sharded = true});
  state_of(parameter_).fully_sharded = true;
  state_of(parameter_).working_storage = {};
  step_size_ = watch_step_size(shard_);
}

at::Tensor ShardedParameter::padded(const at::Tensor& flat, int64_t shards) const {
  const int64_t length = flat.numel() / runs_;
  if (length == shards * run_length_) return flat;
  return at::constant_pad_nd(flat.view({runs_, length}), {0, (shards * run_length_) - length}).view(-1);
}

at::Tensor ShardedParameter::unpadded(const at::Tensor& flat, at::IntArrayRef shape) const {
  const at::Tensor runs = flat.view({runs_, flat.numel() / runs_});
  return runs.narrow(1, 0, c10::multiply_integers(shape) / runs_).contiguous().view(shape).variable_data();
}

// The storage object outlives its memory, so the views that autograd has saved are valid again after the next gather.
void ShardedParameter::allocate(Tensors& wholes, Tensors& shards) {
  if (!whole_.is_same(shard_)) {
    const at::Storage& storage = whole_.storage();
    storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
    set_storage(parameter_.tensor(), storage);
  } else if (!parameter_.tensor().is_alias_of(shard_)) {
    throw UsageError(
        "torch::load or to() has parted '{}' from its shard; load and cast the model before fully_shard, or use "
        "braid::load_checkpoint",
        parameter_.name());
  }
  const int64_t length = ranks_ * runs_ * run_length_;
  if (whole_.numel() < length) padded_whole_ = whole_.new_empty({length});
  append_runs(padded_whole_.defined() ? padded_whole_ : whole_, wholes);
  append_runs(padded(shard_, 1), shards);
}

void ShardedParameter::finish_gather() {
  if (!padded_whole_.defined()) return;
  const at::Tensor runs = whole_.view({runs_, -1});
  runs.copy_(std::exchange(padded_whole_, {}).view({runs_, -1}).narrow(1, 0, runs.size(1)));
}

void ShardedParameter::free() {
  if (whole_.is_same(shard_)) return;
  padded_whole_.reset();
  whole_.storage().set_data_ptr_noswap(at::DataPtr(nullptr, whole_.device()));
  set_storage(parameter_.tensor(), placeholder_.storage());
}

void ShardedParameter::append_runs(const at::Tensor& flat, Tensors& runs) const {
  if (runs_ == 1) return runs.push_back(flat);
  std::ranges::move(flat.view({runs_, flat.numel() / runs_}).unbind(), std::back_inserter(runs));
}

void ShardedParameter::begin_backward() {
  const bool in_place =
      state_of(parameter_).precision.exact_terms == 0 && whole_.dtype() == reduction_options().dtype();
  parameter_.tensor().mutable_grad() = in_place ? std::exchange(unsharded(), {}) : at::Tensor();
}

void ShardedParameter::end_backward() {
  const at::Tensor gradient = std::exchange(parameter_.tensor().mutable_grad(), placeholder_);
  if (gradient.defined()) add_gradient(parameter_, gradient);
}

void ShardedParameter::follow_zero_grad() {
  if (parameter_.tensor().grad().defined()) return;
  parameter_.local().mutable_grad().reset();
  discard();
}

at::Tensor ShardedParameter::take_unsharded() {
  if (!has_unsharded()) return at::zeros({ranks_ * runs_ * run_length_}, reduction_options());
  return padded(std::exchange(unsharded(), {}).contiguous().view(-1), ranks_);
}

at::Tensor ShardedParameter::take_sharded() {
  return has_sharded() ? std::exchange(sharded_, {}) : at::zeros({runs_ * run_length_}, reduction_options());
}

void ShardedParameter::add_sharded(const at::Tensor& term) { add_or_adopt(sharded_, term, term.scalar_type()); }

void ShardedParameter::deliver(Reduce reduce) {
  if (!has_sharded()) return;
  // An expert's gradient was already a sum over the tokens of these ranks.
  const int summed = state_of(parameter_).cut_over.size();
  if (reduce == Reduce::Mean && summed > 1) sharded_.div_(summed);
  const at::Tensor& local = parameter_.local();
  add_or_adopt(local.mutable_grad(), unpadded(take_sharded(), local.sizes()), gradient_dtype(parameter_));
  mark_gradient_if_sharded(parameter_);
}

void ShardedParameter::discard() {
  parameter_.tensor().mutable_grad() = placeholder_;
  unsharded().reset();
  sharded_.reset();
}

at::TensorOptions ShardedParameter::reduction_options() const {
  return shard_.options().dtype(at::promote_types(gradient_dtype(parameter_), at::kFloat));
}

}  // namespace braid::detail
