// An operation is enqueued whole, packing and unpacking included, on a stream of its lane that first waits for the
// caller's. Waiting for its future makes the waiter's stream wait in turn, so the host never waits for the GPU.
//
// NCCL runs all transfers between two ranks on one stream, where a send blocks until it is received. Each direction has
// a backend of its own, so that two ranks can both send before they receive.

#include <braid/comm/c10d/calls.h>
#include <braid/comm/nccl/backend.h>
#include <braid/comm/nccl/transport.h>

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <map>
#include <mutex>

namespace braid::detail {
namespace {

class NcclTransport final : public Transport, public std::enable_shared_from_this<NcclTransport> {
 public:
  NcclTransport(Roster roster, std::string key, std::shared_ptr<Transport> host)
      : roster_(std::move(roster)), key_(std::move(key)), host_(std::move(host)), device_(roster_.session->device) {}

  ~NcclTransport() override {
    for (const auto& [name, backend] : backends_)
      roster_.session->abandoning() ? backend->abort() : backend->shutdown();
  }

  Future start(Request request) override {
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    const std::scoped_lock lock(mutex_);
    // The hosts compare headers, so a rank that is late or disagrees is named as it is on a CPU.
    const Future agreed = is_transfer(request.operation) ? Future() : host_->start({.stands_for = Header::of(request)});
    // NCCL's first operation blocks until all ranks have come.
    if (backends_.empty()) agreed.wait();

    const c10::Stream stream = stream_of(lane_of(request));
    c10::Event ready(device_.type());
    ready.record(devices_.getStream(device_));
    ready.block(stream);
    for (const Tensors* tensors : {&request.outputs, &request.inputs}) {
      for (const at::Tensor& tensor : *tensors) devices_.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
    }
    const c10::StreamGuard on_lane(stream);
    for (const Call& call : start_calls(backend_for(request), request)) {
      call.work->wait();
      call.unpack();
    }
    if (request.finish) request.finish();
    for (const at::Tensor& tensor : request.finished)
      devices_.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
    const auto done = std::make_shared<c10::Event>(device_.type());
    done->record(stream);
    return agreed.then([self = shared_from_this(), done] { done->block(self->devices_.getStream(self->device_)); });
  }

 private:
  c10::Stream stream_of(const LaneKey& lane) {
    // From the pool of high priority, so that none is also one of NCCL's own.
    if (!streams_.contains(lane)) streams_.emplace(lane, devices_.getStreamFromGlobalPool(device_, true));
    return streams_.at(lane);
  }

  c10d::Backend& backend_for(const Request& request) {
    const bool upward = (request.operation == Operation::Send) == (request.peer > roster_.rank);
    const std::string name = !is_transfer(request.operation) ? "all" : upward ? "up" : "down";
    auto& backend = backends_[name];
    if (!backend) backend = make_nccl_backend(roster_, fmt::format("{}/nccl/{}", key_, name));
    return *backend;
  }

  const Roster roster_;
  const std::string key_;
  const std::shared_ptr<Transport> host_;
  const at::Device device_;
  const c10::impl::VirtualGuardImpl devices_{device_.type()};
  std::mutex mutex_;
  std::map<LaneKey, c10::Stream> streams_;
  std::map<std::string, c10::intrusive_ptr<c10d::Backend>> backends_;
};

}  // namespace

std::shared_ptr<Transport> make_nccl_transport(Roster roster, std::string key, std::shared_ptr<Transport> host) {
  return std::make_shared<NcclTransport>(std::move(roster), std::move(key), std::move(host));
}

}  // namespace braid::detail
