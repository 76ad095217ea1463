// Every operator is one kernel, which calls the CPU's on aliases of its tensors.
//
// A launch must return the operator's results with their shapes, even if its stream is held up and the inputs have no
// values yet. LibTorch has few meta kernels without Python, so the operator is then first tried on zeros.

#include "autograd/tape.h"
#include "tests/mock/device.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace braid::mock {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

/// Applies `map` to each defined tensor in an argument or a result.
c10::IValue map_tensors(const c10::IValue& value, const TensorMap& map) {
  if (value.isTensor()) return value.toTensor().defined() ? map(value.toTensor()) : value.toTensor();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, map));
  return list;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

void synchronize(StreamId stream) { Machine::get().synchronize(stream.gpu, Machine::get().record(stream)); }

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pin*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(size, gpu_allocator(), kKeys, dtype.value_or(at::kFloat), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pin*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(size, strides, gpu_allocator(), kKeys, dtype.value_or(at::kFloat));
}

const at::Tensor& resize_tensor(const at::Tensor& tensor, at::IntArrayRef size,
                                std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (tensor.is_contiguous() && tensor.storage().nbytes() < tensor.nbytes()) {
    const c10::DeviceGuard on_device(tensor.device());
    tensor.storage().set_data_ptr_noswap(gpu_allocator()->allocate(tensor.nbytes()));
    tensor.storage().set_nbytes(tensor.nbytes());
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature
}

std::function<void()> copier(const at::Tensor& to, const at::Tensor& from) {
  return [to, from] {
    const PlainCpuScope plain;
    to.copy_(from);
  };
}

// The host waits for a copy to or from the CPU, unless it is `non_blocking` and that memory is pinned.
at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const PlainCpuScope plain;
  const at::Tensor& host = from.is_cpu() ? from : to;
  const StreamId stream = stream_on((from.is_cpu() ? to : from).device());
  TORCH_CHECK(host.is_cpu() || from.device() == to.device(), "the mock has no copies between GPUs");
  Kernel kernel{.name = !host.is_cpu()  ? "aten::copy_"
                        : from.is_cpu() ? "upload"
                                        : "download",
                .variant = std::string(c10::toString(from.scalar_type())) + c10::toString(to.scalar_type())};
  const at::Tensor source = from.is_cpu() ? from : use(kernel, from, /*writes=*/false);
  const at::Tensor target = to.is_cpu() ? at::empty_like(to) : use(kernel, to, /*writes=*/true);
  kernel.run = copier(target, source);
  Machine::get().launch(stream, std::move(kernel));
  if (to.is_cpu()) Machine::get().after_host_waits(stream, copier(to, target));
  if (host.is_cpu() && !(non_blocking && is_pinned(host.storage().data()))) synchronize(stream);
  return to;
}

/// One call of an operator.
class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::Stack arguments)
      : op_(op), arguments_(std::move(arguments)), kernel_{.name = op.schema().name()} {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const c10::AliasInfo* const alias = op.schema().arguments()[i].alias_info();
      TORCH_CHECK(alias == nullptr || alias->isWrite(), "the mock lacks the view ", kernel_.name);
      if (arguments_[i].isDevice()) device_ = arguments_[i].toDevice();
      aliases_.push_back(arguments_[i].isDevice() ? at::Device(at::kCPU)
                                                  : map_tensors(arguments_[i], [&](const at::Tensor& tensor) {
                                                      return alias_of(tensor, /*writes=*/alias != nullptr);
                                                    }));
    }
  }

  c10::Stack launch() && {
    const StreamId stream = stream_on(device_.value_or(kDevice));
    if (reads_values()) {
      Machine::get().launch(stream, kernel_);
      synchronize(stream);
    }
    const bool is_idle = Machine::get().is_idle(stream) && kernel_.name != "aten::_assert_async";
    const at::Tensor random_state =
        is_random() && !is_idle ? at::detail::getDefaultCPUGenerator().get_state() : at::Tensor();
    // Either the results themselves, or tensors of their shapes.
    const c10::Stack models = is_idle ? run(op_, aliases_) : needs_trial() ? run(op_, zeros()) : c10::Stack();
    c10::Stack results = make_results(models);
    count_moved_bytes();
    kernel_.run = [op = op_, aliases = aliases_, places = places_, random_state, is_idle, models] {
      const PlainCpuScope plain;
      const auto values = tensors_in(is_idle ? models : run(op, aliases, random_state));
      for (size_t i = 0; i < places.size(); ++i) {
        if (places[i].defined()) places[i].copy_(values[i]);
      }
    };
    Machine::get().launch(stream, std::move(kernel_));
    return results;
  }

 private:
  /// With a `random_state`, the operator draws the numbers that it would have drawn when it was launched.
  static c10::Stack run(const c10::OperatorHandle& op, c10::Stack stack, const at::Tensor& random_state = {}) {
    // A kernel of the CPU's may resize an `out` argument on the way, which an alias would not allow. The results are
    // taken from here, because LibTorch 2.11 loses them in a boxed call if there are several.
    c10::Stack outs;
    for (size_t i = 0; i < stack.size(); ++i) {
      if (op.schema().arguments()[i].is_out() && stack[i].isTensor())
        outs.push_back(stack[i] = stack[i].toTensor().new_empty({0}));
    }
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const at::Tensor present_state = random_state.defined() ? generator.get_state() : at::Tensor();
    if (random_state.defined()) generator.set_state(random_state);
    const c10::DispatchKey key = op.hasKernelForDispatchKey(kCudaStandIns) ? kCudaStandIns : c10::DispatchKey::CPU;
    // The products inside a kernel are no operators of the program's, so the tape of this thread must not see them.
    ops::detail::Tape().replay([&] { op.redispatchBoxed(c10::DispatchKeySet(key), &stack); });
    if (random_state.defined()) generator.set_state(present_state);
    return outs.empty() ? stack : outs;
  }

  at::Tensor alias_of(const at::Tensor& tensor, bool writes) {
    if (tensor.is_cpu()) {
      TORCH_CHECK(tensor.dim() == 0 && !writes, kernel_.name, " got tensors of the CPU and of a GPU");
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    }
    TORCH_CHECK(device_.value_or(tensor.device()) == tensor.device(), kernel_.name, " got tensors of two GPUs");
    device_ = tensor.device();
    kernel_.variant = c10::toString(tensor.scalar_type());
    resizes_ |= writes && tensor.numel() == 0;
    return use(kernel_, tensor, writes);
  }

  /// Corrects the count for the operators that do not just read their inputs and write their results, each once.
  void count_moved_bytes() {
    static const std::set<std::string> indexing = {"aten::index_select", "aten::gather", "aten::index_add",
                                                   "aten::scatter_add"};
    auto& accesses = kernel_.accesses;
    const auto same_memory = [](const auto& one, const auto& other) {
      return one.block == other.block && one.begin == other.begin;
    };
    // An `out` argument is listed as an argument, and again as a result.
    const bool is_out = op_.schema().arguments().back().is_out();
    for (auto access = accesses.begin(); is_out && access != accesses.end(); ++access) {
      if (access->writes && std::any_of(access + 1, accesses.end(), std::bind_front(same_memory, *access)))
        access->moved = 0;
    }
    const bool only_writes = kernel_.name == "aten::fill_" || kernel_.name == "aten::zero_";
    for (Kernel::Access& access : accesses) {
      if (access.writes && kernel_.name.ends_with('_') && !only_writes) access.moved *= 2;
    }
    if (!indexing.contains(kernel_.name) || accesses.empty()) return;
    // Only the indexed elements of the first argument move.
    const Kernel::Access table = accesses.front();
    size_t indexed = 0;
    for (const Kernel::Access& access : accesses)
      indexed = std::max(indexed, same_memory(access, table) ? 0 : access.moved);
    for (Kernel::Access& access : accesses) access.moved = std::min(access.moved, indexed);
  }

  bool is_random() const { return op_.hasTag(at::Tag::nondeterministic_seeded); }

  /// Whether the host needs the values of the inputs, for the result or for its shape.
  bool reads_values() const {
    if (kernel_.name == "aten::index") {
      const auto is_mask = [](const at::Tensor& index) { return index.scalar_type() == at::kBool; };
      return std::ranges::any_of(tensors_in(arguments_[1]), is_mask);
    }
    return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
  }

  bool needs_trial() const {
    const auto is_new = [](const c10::Argument& result) { return result.alias_info() == nullptr; };
    return resizes_ || is_random() || std::ranges::any_of(op_.schema().returns(), is_new);
  }

  c10::Stack zeros() const {
    c10::Stack stack;
    for (const c10::IValue& alias : aliases_) {
      stack.push_back(map_tensors(alias, [](const at::Tensor& tensor) {
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : at::zeros_like(tensor);
      }));
    }
    return stack;
  }

  /// The argument that a result is.
  c10::IValue argument_for(const c10::AliasInfo& result) const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const c10::AliasInfo* const alias = op_.schema().arguments()[i].alias_info();
      if (alias != nullptr && *alias == result) return arguments_[i];
    }
    TORCH_CHECK(false, "a result of ", kernel_.name, " is no argument");
  }

  /// Allocates the results like `models`, and notes in `places_` where the kernel must put each.
  c10::Stack make_results(const c10::Stack& models) {
    c10::Stack results;
    for (const c10::Argument& result : op_.schema().returns()) {
      const c10::IValue model = models.empty() ? c10::IValue() : models[results.size()];
      if (result.alias_info() == nullptr) {
        results.push_back(map_tensors(model, [&](const at::Tensor& like) {
          at::Tensor fresh = at::empty_like(like, like.options().device(device_.value_or(kDevice)));
          places_.push_back(use(kernel_, fresh, /*writes=*/true));
          return fresh;
        }));
        continue;
      }
      const at::Tensor written = results.emplace_back(argument_for(*result.alias_info())).toTensor();
      const bool is_out = op_.schema().arguments().back().is_out();
      if (is_out && written.numel() == 0) resize_tensor(written, model.toTensor().sizes(), {});
      places_.push_back(is_out ? use(kernel_, written, /*writes=*/true) : at::Tensor());
    }
    return results;
  }

  c10::OperatorHandle op_;
  c10::Stack arguments_;
  Kernel kernel_;
  c10::Stack aliases_;
  std::optional<at::Device> device_;
  bool resizes_ = false;
  std::vector<at::Tensor> places_;
};

void launch_operator(const c10::OperatorHandle& op, c10::Stack* stack) {
  const PlainCpuScope plain;
  for (c10::IValue& result : Call(op, torch::jit::pop(*stack, op.schema().arguments().size())).launch())
    stack->push_back(std::move(result));
}

}  // namespace

void register_operators() {
  static auto rest = MAKE_TORCH_LIBRARY_IMPL(_, PrivateUse1);
  static auto own = MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse1);
  static auto above = MAKE_TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1);
  own.impl("empty.memory_format", empty);
  own.impl("empty_strided", empty_strided);
  own.impl("resize_", resize_tensor);
  own.impl("_copy_from", copy);
  own.impl("as_strided", at::native::as_strided_tensorimpl);
  own.impl("view", static_cast<at::Tensor (*)(const at::Tensor&, at::IntArrayRef)>(at::native::view));
  own.impl("_reshape_alias", at::native::_reshape_alias);
  own.impl("unfold", at::native::unfold);
  // Each of these is one kernel on CUDA, and would be several here.
  for (const char* name : {"_fused_rms_norm", "_grouped_mm", "silu_backward"})
    own.impl(name, torch::CppFunction::makeFromBoxedFunction<&launch_operator>());
  // So that `set_data` can move a tensor to the mock, as it can to CUDA.
  above.impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
  rest.fallback(torch::CppFunction::makeFromBoxedFunction<&launch_operator>());
}

}  // namespace braid::mock
