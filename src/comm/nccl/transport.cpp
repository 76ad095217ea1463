// An operation is enqueued whole, packing and unpacking included, on a stream of its lane that first waits for the
// caller's. Waiting for its future makes the waiter's stream wait in turn, so the host never waits for the GPU. The
// hosts compare headers meanwhile, so a rank that is late or disagrees is named as it is on a CPU.
//
// NCCL runs all transfers between two ranks on one stream, where a send blocks until it is received. Each direction has
// a backend of its own, so that two ranks can both send before they receive.

#include "comm/nccl/transport.h"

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

/// Keeps an operation's tensors from the allocator until the caller's stream has waited for it. Telling the allocator
/// of the lane's stream would do too, but then a host that runs ahead could use none of that memory again.
class Enqueued {
 public:
  Enqueued(Request request, c10::Stream lane) : request_(std::move(request)), lane_(lane) { done_->record(lane); }
  Enqueued(const Enqueued&) = delete;
  Enqueued& operator=(const Enqueued&) = delete;

  ~Enqueued() {
    for (const Tensors* tensors : {&request_.outputs, &request_.inputs, &request_.finished}) {
      for (const at::Tensor& tensor : *tensors) record_stream(tensor, lane_);
    }
  }

  const std::shared_ptr<c10::Event>& done() const { return done_; }

  void join() {
    done_->block(current_stream(lane_.device()));
    request_ = {};
  }

 private:
  Request request_;
  const c10::Stream lane_;
  const std::shared_ptr<c10::Event> done_ = std::make_shared<c10::Event>(lane_.device_type());
};

class NcclTransport final : public Transport, public std::enable_shared_from_this<NcclTransport> {
 public:
  NcclTransport(Roster roster, std::string key, std::shared_ptr<Transport> host)
      : roster_(std::move(roster)), key_(std::move(key)), host_(std::move(host)), device_(roster_.session->device) {}

  ~NcclTransport() override {
    for (const auto& [name, backend] : backends_) {
      if (roster_.session->abandoning()) {
        // One communicator's abort may block until another's has come, and a failing rank must get to say why.
        std::thread(std::packaged_task<void()>([doomed = backend] { doomed->abort(); })).detach();
      } else {
        backend->shutdown();
      }
    }
  }

  Future start(Request request) override {
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    const std::scoped_lock lock(mutex_);
    const Future agreed = compare_calls(request);
    const LaneKey lane = lane_of(request);
    // NCCL connects ranks at their first operation, and blocks until all of them have come.
    if (connected_.insert(lane.second).second) lane == kCollectives ? agreed.wait() : connect(request.peer);

    const std::string name =
        fmt::format("{}{} in group '{}'", to_string(request.operation),
                    lane == kCollectives ? "" : " with " + roster_.describe(std::vector{request.peer}), roster_.name);
    const std::shared_ptr<Enqueued> enqueued = enqueue(std::move(request));
    watchdog_.watch(enqueued->done(), name);
    return agreed.then([self = shared_from_this(), enqueued] { enqueued->join(); });
  }

 private:
  Future compare_calls(const Request& request) {
    const Header header = Header::of(request);
    if (is_transfer(request.operation)) {
      return host_->start({.operation = request.operation, .peer = request.peer, .stands_for = header});
    }
    if (request.operation != Operation::AllToAll) return host_->start({.stands_for = header});

    const std::vector<int64_t> one_each(roster_.size(), sizeof(int64_t));
    const at::Tensor coming = at::empty({roster_.size()}, at::kLong);
    const Future traded = host_->start({.operation = Operation::AllToAll,
                                        .outputs = {coming},
                                        .inputs = {at::tensor(request.input_bytes)},
                                        .output_bytes = one_each,
                                        .input_bytes = one_each});
    return traded.then([roster = roster_, coming, expected = request.output_bytes, number = ++all_to_alls_] {
      for (int peer = 0; peer < roster.size(); ++peer) {
        Header::of_part(expected[peer])
            .expect(Header::of_part(coming[peer].item<int64_t>()), peer, roster, Operation::AllToAll, number);
      }
    });
  }

  /// Both directions, and in one order on both ranks, whichever direction they use later.
  void connect(int peer) {
    // NCCL would wait for the peer without a timeout.
    const auto [low, high] = std::minmax(roster_.rank, peer);
    const Roster pair{roster_.session,
                      roster_.name,
                      roster_.rank == low ? 0 : 1,
                      {roster_.world_ranks[low], roster_.world_ranks[high]}};
    exchange_in_store(pair, fmt::format("{}/nccl/{}-{}", key_, low, high), "",
                      fmt::format("to begin its first transfer in group '{}'", roster_.name));
    const at::Tensor token = at::zeros({1}, device_);
    const Request send{.operation = Operation::Send, .inputs = {token}, .peer = peer};
    const Request receive{.operation = Operation::Recv, .outputs = {at::empty_like(token)}, .peer = peer};
    enqueue(roster_.rank < peer ? send : receive);
    enqueue(roster_.rank < peer ? receive : send);
  }

  std::shared_ptr<Enqueued> enqueue(Request request) {
    const c10::Stream stream = stream_of(lane_of(request));
    c10::Event ready(device_.type());
    ready.record(current_stream(device_));
    ready.block(stream);
    const c10::StreamGuard on_lane(stream);
    for (const Call& call : start_calls(backend_for(request), request)) {
      call.work->wait();
      call.unpack();
    }
    if (request.finish) request.finish();
    return std::make_shared<Enqueued>(std::move(request), stream);
  }

  c10::Stream stream_of(const LaneKey& lane) {
    // From the pool of high priority, so that none is also one of NCCL's own.
    if (!streams_.contains(lane)) streams_.emplace(lane, high_priority_stream(device_));
    return streams_.at(lane);
  }

  c10d::Backend& backend_for(const Request& request) {
    const bool upward = (request.operation == Operation::Send) == (request.peer > roster_.rank);
    const std::string name = !is_transfer(request.operation) ? "all" : upward ? "up" : "down";
    if (!backends_.contains(name)) {
      const auto& stand_in = roster_.session->stand_in_for_nccl;
      const std::string key = fmt::format("{}/nccl/{}", key_, name);
      backends_.emplace(name, stand_in ? stand_in(roster_, key) : make_nccl_backend(roster_, key));
    }
    return *backends_.at(name);
  }

  const Roster roster_;
  const std::string key_;
  const std::shared_ptr<Transport> host_;
  const at::Device device_;
  std::mutex mutex_;
  std::set<int> connected_;  // Peers, and -1 for the whole group.
  uint64_t all_to_alls_ = 0;
  std::map<LaneKey, c10::Stream> streams_;
  std::map<std::string, c10::intrusive_ptr<c10d::Backend>> backends_;
  Watchdog watchdog_{roster_.session};
};

}  // namespace

std::shared_ptr<Transport> make_nccl_transport(Roster roster, std::string key, std::shared_ptr<Transport> host) {
  return std::make_shared<NcclTransport>(std::move(roster), std::move(key), std::move(host));
}

}  // namespace braid::detail
