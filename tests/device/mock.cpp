#include "tests/device/mock.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <bit>

namespace braid::test {
namespace {

constexpr auto kMock = at::kPrivateUse1;
constexpr c10::DispatchKeySet kMockKeys(c10::DispatchKey::PrivateUse1);

thread_local int computing = 0;

void* flipped(const void* address) { return std::bit_cast<void*>(std::bit_cast<uintptr_t>(address) ^ (1ULL << 62)); }

struct MockAllocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    // All ones are NaN, so that nothing gets away with reading memory before it is written.
    void* memory = std::memset(operator new(bytes), 0xFF, bytes);
    return {flipped(memory), memory, [](void* context) { operator delete(context); }, at::Device(kMock, 0)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(flipped(to), flipped(from), bytes);
  }
} mock_allocator;

struct MockGuard : c10::impl::NoOpDeviceGuardImpl<kMock> {
  at::Device getDevice() const override { return {kMock, 0}; }
  at::Device exchangeDevice(at::Device /*device*/) const override { return getDevice(); }
  c10::Stream getStream(at::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, at::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return !mock_is_stuck(); }
  c10::Stream getStreamFromGlobalPool(at::Device device, bool /*high_priority*/) const override {
    return getStream(device);
  }
};

struct MockHooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(at::DeviceIndex /*index*/) const override { return true; }
  const at::Generator& getDefaultGenerator(at::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(flipped(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor mock_empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                      std::optional<at::Device> /*device*/, std::optional<bool> /*pin*/,
                      std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &mock_allocator, kMockKeys, dtype.value_or(at::kFloat), format);
}

at::Tensor mock_empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                              std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                              std::optional<bool> /*pin*/) {
  return at::detail::empty_strided_generic(size, strides, &mock_allocator, kMockKeys, dtype.value_or(at::kFloat));
}

const at::Tensor& mock_resize(const at::Tensor& tensor, at::IntArrayRef size,
                              std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (tensor.is_contiguous() && tensor.storage().nbytes() < tensor.nbytes()) {
    tensor.storage().set_data_ptr_noswap(mock_allocator.allocate(tensor.nbytes()));
    tensor.storage().set_nbytes(tensor.nbytes());
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature
}

at::Tensor mock_copy(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  if (to.is_cpu() && computing == 0) ++reads_from_mock();
  if (to.numel() > 0) on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor mock_copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return mock_copy(from, to.is_cpu() ? to : mock_resize(to, from.sizes(), {}), false);
}

void compute_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const std::string& name = op.schema().name();
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    auto tensors = argument.isTensorList() ? argument.toTensorVector() : std::vector<at::Tensor>();
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, name, " got tensors of two devices");
    }
  }
  if (name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero") ++reads_from_mock();
  ++computing;
  const auto done = c10::make_scope_exit([] { --computing; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

int& reads_from_mock() {
  thread_local int reads = 0;
  return reads;
}

std::atomic<bool>& mock_is_stuck() {
  static std::atomic<bool> stuck = false;
  return stuck;
}

at::DeviceType mock_device() {
  static auto rest = MAKE_TORCH_LIBRARY_IMPL(_, PrivateUse1);
  static auto own = MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse1);
  static auto above = MAKE_TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1);
  static MockGuard guard;
  static MockHooks hooks;
  [[maybe_unused]] static const bool installed = [] {
    c10::register_privateuse1_backend("mock");
    const c10::impl::DeviceGuardImplRegistrar registrar(kMock, &guard);
    at::RegisterPrivateUse1HooksInterface(&hooks);
    c10::SetAllocator(kMock, &mock_allocator);
    own.impl("empty.memory_format", mock_empty);
    own.impl("empty_strided", mock_empty_strided);
    own.impl("resize_", mock_resize);
    own.impl("_copy_from", mock_copy);
    own.impl("_copy_from_and_resize", mock_copy_and_resize);
    own.impl("as_strided", at::native::as_strided_tensorimpl);
    own.impl("view", static_cast<at::Tensor (*)(const at::Tensor&, at::IntArrayRef)>(at::native::view));
    own.impl("_reshape_alias", at::native::_reshape_alias);
    // So that `set_data` can move a tensor to it, as it can to CUDA.
    above.impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
    rest.fallback(torch::CppFunction::makeFromBoxedFunction<&compute_on_host>());
    return true;
  }();
  return kMock;
}

}  // namespace braid::test
