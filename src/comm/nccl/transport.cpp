// An operation is enqueued whole, packing and unpacking included, on a stream of its lane that first waits for the
// caller's. Waiting for its future makes the waiter's stream wait in turn, so the host waits neither for the GPU nor
// for another rank. The hosts compare their calls beside the operation, and a difference fails the session from the
// thread that finds it.
//
// NCCL runs all transfers between two ranks on one stream, where a send blocks until it is received. Each direction has
// a backend of its own, so that two ranks can both send before they receive.

#include "comm/nccl/transport.h"

#include <braid/comm/gpu_timeline.h>

#include "comm/c10d/calls.h"
#include "comm/nccl/backend.h"
#include "comm/nccl/watchdog.h"
#include "comm/rendezvous.h"
#include "torch_internals/device.h"

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include <map>
#include <set>

namespace braid::detail {
namespace {

/// Keeps an operation's tensors from the allocator until the stream that started it has waited for it. Telling the
/// allocator of the lane's stream would do too, but then a host that runs ahead could use none of that memory again.
class HeldTensors {
 public:
  HeldTensors(Request request, c10::Stream caller, c10::Stream lane)
      : request_(std::move(request)), caller_(caller), lane_(lane) {}
  HeldTensors(const HeldTensors&) = delete;
  HeldTensors& operator=(const HeldTensors&) = delete;

  ~HeldTensors() {
    for (const Tensors* tensors : {&request_.outputs, &request_.inputs, &request_.finished}) {
      for (const at::Tensor& tensor : *tensors) record_stream(tensor, lane_);
    }
  }

  void note_wait(c10::Stream waiter) {
    if (waiter == caller_) request_ = {};
  }

 private:
  Request request_;
  const c10::Stream caller_;
  const c10::Stream lane_;
};

class NcclTransport final : public Transport, public std::enable_shared_from_this<NcclTransport> {
 public:
  NcclTransport(Roster roster, std::string key, std::shared_ptr<Transport> host)
      : roster_(std::move(roster)), key_(std::move(key)), host_(std::move(host)), device_(roster_.session->device) {}

  ~NcclTransport() override {
    Session& session = *roster_.session;
    const Watchdog::Left left = watchdog_.drain();
    if (left == Watchdog::Left::Work) {
      session.communicators->abort(
          fmt::format("rank {} has left an operation of group '{}' unfinished", session.rank, roster_.name));
      return;
    }
    std::vector<BackendPointer> backends;
    for (const auto& [name, backend] : backends_) backends.push_back(backend);
    const bool is_orderly = left == Watchdog::Left::Nothing && !session.abandoning();
    is_orderly ? shut_down_together(backends) : abort_together(backends);
  }

  Future start(Request request) override {
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    const std::scoped_lock lock(mutex_);
    const LaneKey lane = lane_of(request);
    // NCCL connects ranks at their first operation, in a call that no abort can end. So the hosts meet before that
    // call.
    const bool is_first = connected_.insert(lane.second).second;
    if (is_first && lane != kCollectives) connect(request.peer, request.entry);
    const Future comparison = compare_calls(request);
    if (is_first && lane == kCollectives) comparison.wait();
    return enqueue(std::move(request), comparison);
  }

 private:
  void join(const Launch& launch, HeldTensors& held) {
    roster_.session->throw_if_aborted();
    const c10::Stream waiter = current_stream(device_);
    const auto span = GpuTimeline::span(device_, Timeline::Kind::Waiting, [] { return "waiting"; });
    launch.done.block(waiter);
    held.note_wait(waiter);
    watchdog_.note_wait(launch);
  }

  Future compare_calls(const Request& request) {
    const Header header = Header::of(request);
    if (is_transfer(request.operation)) {
      const Future compared =
          host_->start({.operation = request.operation, .peer = request.peer, .stands_for = header});
      // The receiver compares.
      return request.operation == Operation::Recv ? compared : Future();
    }
    if (request.operation != Operation::AllToAll) return host_->start({.stands_for = header});

    const std::vector<int64_t> one_each(roster_.size(), sizeof(int64_t));
    const at::Tensor coming = at::empty({roster_.size()}, at::kLong);
    const auto compare = [roster = roster_, coming, expected = request.output_bytes, number = request.entry.number] {
      for (int peer = 0; peer < roster.size(); ++peer) {
        Header::of_part(expected[peer])
            .expect(Header::of_part(coming.const_data_ptr<int64_t>()[peer]), peer, roster, Operation::AllToAll, number);
      }
    };
    return host_->start({.operation = Operation::AllToAll,
                         .outputs = {coming},
                         .inputs = {at::tensor(request.input_bytes)},
                         .output_bytes = one_each,
                         .input_bytes = one_each,
                         .finish = compare});
  }

  /// Both directions, and in one order on both ranks, whichever direction they use later.
  void connect(int peer, const Record::Entry& entry) {
    const auto [low, high] = std::minmax(roster_.rank, peer);
    const Roster pair{roster_.session,
                      roster_.name,
                      roster_.rank == low ? 0 : 1,
                      {roster_.world_ranks[low], roster_.world_ranks[high]}};
    meet_in_store(pair, fmt::format("{}/nccl/{}-{}", key_, low, high),
                  fmt::format("to begin its first transfer in group '{}'", roster_.name));
    const at::Tensor token = at::zeros({1}, device_);
    const Request send{.operation = Operation::Send, .inputs = {token}, .peer = peer, .entry = entry};
    const Request receive{
        .operation = Operation::Recv, .outputs = {at::empty_like(token)}, .peer = peer, .entry = entry};
    enqueue(roster_.rank < peer ? send : receive, {}).wait();
    enqueue(roster_.rank < peer ? receive : send, {}).wait();
  }

  Future enqueue(Request request, const Future& comparison) {
    const auto launch = std::make_shared<Launch>(request, backend_for(request), device_.type(), comparison);
    // Already now, since NCCL blocks the host when it connects, which it does anew for each of its algorithms.
    watchdog_.watch(launch);
    const c10::Stream caller = current_stream(device_);
    const c10::Stream lane = stream_of(lane_of(request));
    try {
      c10::Event ready(device_.type());
      ready.record(caller);
      ready.block(lane);
      const c10::StreamGuard on_lane(lane);
      const auto span =
          GpuTimeline::span(device_, Timeline::Kind::Communication, [&] { return request.entry.describe(); });
      for (const Call& call : start_calls(*launch->backend, request)) {
        call.work->wait();
        call.unpack();
      }
      if (request.finish) request.finish();
      launch->done.record(lane);
      launch->is_enqueued = true;
    } catch (const std::exception& error) {
      // The peers' kernels wait for one that will not come.
      roster_.session->communicators->abort(fmt::format("rank {} could not start {}: {}", roster_.session->rank,
                                                        request.entry.describe(), plain_message(error)));
      throw;
    }
    const auto held = std::make_shared<HeldTensors>(std::move(request), caller, lane);
    return Future([self = shared_from_this(), launch, held] { self->join(*launch, *held); });
  }

  c10::Stream stream_of(const LaneKey& lane) {
    // From the pool of high priority, so that none is also one of NCCL's own.
    if (!streams_.contains(lane)) streams_.emplace(lane, high_priority_stream(device_));
    return streams_.at(lane);
  }

  BackendPointer backend_for(const Request& request) {
    const bool upward = (request.operation == Operation::Send) == (request.peer > roster_.rank);
    const std::string name = !is_transfer(request.operation) ? "all" : upward ? "up" : "down";
    if (!backends_.contains(name)) {
      const BackendPointer backend = make_nccl_backend(roster_, fmt::format("{}/nccl/{}", key_, name));
      roster_.session->communicators->add(backend);
      backends_.emplace(name, backend);
    }
    return backends_.at(name);
  }

  const Roster roster_;
  const std::string key_;
  const std::shared_ptr<Transport> host_;
  const at::Device device_;
  std::mutex mutex_;
  std::set<int> connected_;  // Peers, and -1 for the whole group.
  std::map<LaneKey, c10::Stream> streams_;
  std::map<std::string, BackendPointer> backends_;
  Watchdog watchdog_{roster_.session};
};

}  // namespace

std::shared_ptr<Transport> make_nccl_transport(Roster roster, std::string key, std::shared_ptr<Transport> host) {
  return std::make_shared<NcclTransport>(std::move(roster), std::move(key), std::move(host));
}

}  // namespace braid::detail
