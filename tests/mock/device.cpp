#include "tests/mock/device.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

namespace braid::mock {
namespace {

thread_local at::DeviceIndex current_gpu = 0;
thread_local std::array<int, kGpus> current_streams{};

int index_of(at::Device device) { return device.has_index() ? device.index() : current_gpu; }

StreamId id_of_stream(const c10::Stream& stream) { return {stream.device_index(), static_cast<int>(stream.id())}; }

c10::Stream as_stream(StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kDevice, static_cast<at::DeviceIndex>(id.gpu)}, id.stream);
}

/// braid takes its streams from the pool of high priority, and c10d those of NCCL from the other.
std::string role_of(int stream) {
  if (stream == 0) return "the compute stream";
  return stream > kPoolStreams ? "a side stream" : "a stream of NCCL's";
}

using Owner = std::shared_ptr<Block>;

struct GpuAllocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    const at::Device device(kDevice, current_gpu);
    if (bytes == 0) return {nullptr, device};
    auto* const owner = new Owner(Machine::get().allocate(stream_on(device), bytes));
    const auto free = [](void* context) {
      const std::unique_ptr<Owner> doomed(static_cast<Owner*>(context));
      Machine::get().free(*doomed);
    };
    return {flipped((*owner)->bytes.data()), owner, free, device};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the mock has no copy-on-write");
  }
};

struct PinnedAllocator : at::Allocator {
  static PinnedAllocator& get() {
    static auto* const allocator = new PinnedAllocator();
    return *allocator;
  }

  at::DataPtr allocate(size_t bytes) override {
    void* const memory = std::memset(operator new(bytes), 0xFF, bytes);
    const std::scoped_lock lock(mutex);
    addresses.insert(memory);
    const auto free = [](void* context) {
      const std::scoped_lock freeing(get().mutex);
      get().addresses.erase(context);
      operator delete(context);
    };
    return {memory, memory, free, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  std::mutex mutex;
  std::set<const void*> addresses;
};

struct Event {
  using Time = std::chrono::steady_clock::time_point;

  StreamId stream;
  Clock clock{};
  /// For an event that can be timed, when its stream came to it. A kernel that uses no memory notes that.
  std::shared_ptr<Time> time;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return kDevice; }
  at::DeviceIndex deviceCount() const noexcept override { return kGpus; }
  at::Device getDevice() const override { return {kDevice, current_gpu}; }
  void setDevice(at::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(at::Device device) const noexcept override {
    current_gpu = static_cast<at::DeviceIndex>(index_of(device));
  }
  at::Device exchangeDevice(at::Device device) const override {
    const at::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(at::Device device) const override { return as_stream(stream_on(device)); }
  c10::Stream getDefaultStream(at::Device device) const override { return as_stream({index_of(device), 0}); }
  c10::Stream getStreamFromGlobalPool(at::Device device, bool high_priority) const override {
    return as_stream({index_of(device), Machine::get().next_pool_stream(index_of(device), high_priority)});
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto [gpu, number] = id_of_stream(stream);
    return as_stream({gpu, std::exchange(current_streams.at(gpu), number)});
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Machine::get().synchronize(stream.device_index(), Machine::get().record(id_of_stream(stream)));
  }

  void record(void** event, const c10::Stream& stream, at::DeviceIndex /*index*/, c10::EventFlag flag) const override {
    if (*event == nullptr) *event = new Event();
    auto& [id, clock, time] = *static_cast<Event*>(*event);
    id = id_of_stream(stream);
    if (flag != c10::EventFlag::PYTORCH_DEFAULT) {
      time = std::make_shared<Event::Time>();
      Machine::get().launch(id, {.name = "timestamp", .run = [noted = time] { *noted = Event::Time::clock::now(); }});
    }
    clock = Machine::get().record(id);
  }
  void destroyEvent(void* event, at::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  bool queryEvent(void* event) const override {
    const auto& [stream, clock, time] = *static_cast<Event*>(event);
    return Machine::get().is_done(stream.gpu, clock);
  }
  double elapsedTime(void* first, void* second, at::DeviceIndex /*index*/) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "an event is timed before its stream has come to it");
    const auto time_of = [](void* event) { return *static_cast<Event*>(event)->time; };
    return std::chrono::duration<double, std::milli>(time_of(second) - time_of(first)).count();
  }
  void block(void* event, const c10::Stream& waiter) const override {
    const auto& [stream, clock, time] = *static_cast<Event*>(event);
    TORCH_CHECK(stream.gpu == waiter.device_index(), "the mock has no waits between GPUs");
    if (stream == id_of_stream(waiter)) return;
    if (takes_effect(role_of(id_of_stream(waiter).stream) + " waits for " + role_of(stream.stream)))
      Machine::get().make_wait(id_of_stream(waiter), clock);
  }
  void synchronizeEvent(void* event) const override {
    const auto& [stream, clock, time] = *static_cast<Event*>(event);
    if (takes_effect("the host waits for an event")) Machine::get().synchronize(stream.gpu, clock);
  }
  void recordDataPtrOnStream(const at::DataPtr& data, const c10::Stream& stream) const override {
    const int number = id_of_stream(stream).stream;
    if (data.get_context() != nullptr && takes_effect("record_stream for " + role_of(number)))
      Machine::get().record_stream(**static_cast<Owner*>(data.get_context()), number);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(at::DeviceIndex index) const override { return index == current_gpu; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
  const at::Generator& getDefaultGenerator(at::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

}  // namespace

StreamId stream_on(at::Device device) { return {index_of(device), current_streams.at(index_of(device))}; }

at::Allocator* gpu_allocator() {
  static GpuAllocator allocator;
  return &allocator;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(PinnedAllocator::get().mutex);
  return PinnedAllocator::get().addresses.contains(address);
}

at::Tensor use(Kernel& kernel, const at::Tensor& tensor, bool writes) {
  if (tensor.numel() == 0) return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  void* const address = flipped(tensor.const_data_ptr());
  const auto* const owner = static_cast<Owner*>(tensor.storage().data_ptr().get_context());
  TORCH_CHECK(owner != nullptr, kernel.name, " got a tensor whose memory has been freed");
  const size_t begin = tensor.storage_offset() * tensor.itemsize();
  const size_t end = begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  TORCH_CHECK(end <= (*owner)->bytes.size(), kernel.name, " got a tensor that is larger than its memory");
  kernel.accesses.push_back({*owner, begin, end, writes, std::min(tensor.nbytes(), end - begin)});
  return at::from_blob(address, tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

void reset(const Options& options) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    c10::register_privateuse1_backend("mock");
    const c10::impl::DeviceGuardImplRegistrar registrar(kDevice, new Guard());
    at::RegisterPrivateUse1HooksInterface(new Hooks());
    c10::SetAllocator(kDevice, gpu_allocator());
    register_operators();
    register_cuda_operators();
    at::globalContext().lazyInitDevice(kDevice);
  });
  Machine::get().reset(options);
}

}  // namespace braid::mock
