#include "data_parallel/sharded_parameter.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {
namespace {

// The first elements of `flat`, as a tensor that autograd does not know to be a view.
at::Tensor unpadded(const at::Tensor& flat, at::IntArrayRef shape) {
  return flat.narrow(0, 0, c10::multiply_integers(shape)).view(shape).variable_data();
}

void set_storage(const at::Tensor& tensor, const at::Storage& storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
}

at::Tensor placeholder_for(const Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor();
  const at::Storage storage(at::Storage::use_byte_size_t(), tensor.nbytes(), at::DataPtr(nullptr, tensor.device()));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      fmt::format("parameter '{}' is sharded; call its module through the braid::Layer, give the optimiser "
                  "braid::local_tensors of the parameters, and read whole values with full_state",
                  parameter.name()));
  at::Tensor placeholder = tensor.variable_data();
  set_storage(placeholder, storage);
  return placeholder;
}

void add_or_adopt(at::Tensor& sum, const at::Tensor& term, at::ScalarType dtype) {
  sum = sum.defined() ? sum.add_(term) : term.to(dtype);
}

}  // namespace

ShardedParameter::ShardedParameter(Parameter parameter, const DataAxes& axes, const ShardOptions& options)
    : parameter_(std::move(parameter)),
      rank_(axes.shard.rank()),
      trains_(parameter_.tensor().requires_grad()),
      exact_terms_(options.exact_terms) {
  const at::Tensor& tensor = parameter_.tensor();
  const at::Tensor values = at::atleast_1d(tensor.variable_data());
  const int64_t ranks = axes.shard.size();
  const int64_t rows = values.size(0);
  const int64_t share = (rows + ranks - 1) / ranks;
  const int64_t first = std::min(rank_ * share, rows);
  at::Tensor kept = values.slice(0, first, first + share);
  if (tensor.dim() == 0 && rank_ == 0) kept = kept.squeeze(0);

  const int64_t width = c10::multiply_integers(values.sizes().slice(1));
  shard_ = ranks == 1 ? values.contiguous().view(-1) : at::zeros({share * width}, values.options());
  const at::Tensor local = unpadded(shard_, kept.sizes()).requires_grad_(trains_);
  if (ranks > 1 && parameter_.has_value()) local.variable_data().copy_(kept);
  // So an update of the shard shows that a gathered copy, or a graph that has saved it, is out of date.
  local.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());

  const auto dtype =
      tensor.is_floating_point() ? options.compute_dtype.value_or(tensor.scalar_type()) : tensor.scalar_type();
  const bool resident = ranks == 1 && dtype == tensor.scalar_type();
  whole_ = resident ? shard_ : at::empty({ranks * shard_.numel()}, values.options().dtype(dtype));
  tensor.set_data(unpadded(whole_, tensor.sizes()));
  placeholder_ = placeholder_for(parameter_);
  tensor.mutable_grad() = placeholder_;
  free();

  parameter_.keep(local, 0, first);
  parameter_.place({.group = axes.replicate});
  parameter_.place({.group = axes.shard, .sharded = true});
}

void ShardedParameter::follow_freezing() {
  if (parameter_.tensor().requires_grad() == trains_ && parameter_.local().requires_grad() == trains_) return;
  trains_ = !trains_;
  parameter_.tensor().requires_grad_(trains_);
  parameter_.local().requires_grad_(trains_);
}

// The storage object outlives its memory, so the views that autograd has saved are valid again after the next gather.
at::Tensor ShardedParameter::allocate() {
  if (whole_.is_same(shard_)) return shard_;
  const at::Storage& storage = whole_.storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  set_storage(parameter_.tensor(), storage);
  if (whole_.dtype() == shard_.dtype()) return shard_;
  return whole_.narrow(0, rank_ * shard_.numel(), shard_.numel()).copy_(shard_);
}

void ShardedParameter::free() {
  if (whole_.is_same(shard_)) return;
  whole_.storage().set_data_ptr_noswap(at::DataPtr(nullptr, whole_.device()));
  set_storage(parameter_.tensor(), placeholder_.storage());
}

void ShardedParameter::begin_backward() {
  const bool in_place = exact_terms_ == 0 && whole_.dtype() == reduction_options().dtype();
  parameter_.tensor().mutable_grad() = in_place ? std::exchange(unsharded_, {}) : at::Tensor();
}

void ShardedParameter::end_backward() {
  const at::Tensor gradient = std::exchange(parameter_.tensor().mutable_grad(), placeholder_);
  if (gradient.defined()) add_unsharded(gradient);
}

void ShardedParameter::add_unsharded(const at::Tensor& term) {
  if (exact_terms_ > 0) return add_exactly(unsharded_, term, exact_terms_, parameter_.name());
  add_or_adopt(unsharded_, term.to_dense(), reduction_options().dtype().toScalarType());
}

void ShardedParameter::follow_zero_grad() {
  if (parameter_.tensor().grad().defined()) return;
  parameter_.local().mutable_grad().reset();
  discard();
}

at::Tensor ShardedParameter::take_unsharded() {
  if (!has_unsharded()) return at::zeros({whole_.numel()}, reduction_options());
  const at::Tensor flat = std::exchange(unsharded_, {}).contiguous().view(-1);
  return flat.numel() == whole_.numel() ? flat : at::constant_pad_nd(flat, {0, whole_.numel() - flat.numel()});
}

at::Tensor ShardedParameter::take_sharded() {
  return has_sharded() ? std::exchange(sharded_, {}) : at::zeros({shard_.numel()}, reduction_options());
}

void ShardedParameter::add_sharded(const at::Tensor& term) { add_or_adopt(sharded_, term, term.scalar_type()); }

void ShardedParameter::deliver() {
  if (!has_sharded()) return;
  const at::Tensor& local = parameter_.local();
  add_or_adopt(local.mutable_grad(), unpadded(take_sharded(), local.sizes()),
               exact_terms_ > 0 ? at::kDouble : local.scalar_type());
}

void ShardedParameter::discard() {
  parameter_.tensor().mutable_grad() = placeholder_;
  unsharded_.reset();
  sharded_.reset();
}

at::TensorOptions ShardedParameter::reduction_options() const {
  return shard_.options().dtype(at::promote_types(shard_.scalar_type(), exact_terms_ > 0 ? at::kDouble : at::kFloat));
}

}  // namespace braid::detail
