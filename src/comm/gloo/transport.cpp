// Gloo takes on trust that the ranks agree, and otherwise hangs, aborts or returns garbage. So every operation begins
// with an exchange of headers.

#include "comm/gloo/transport.h"

#include <braid/error.h>
#include <braid/monitor/timeline.h>

#include "comm/gloo/agreement.h"
#include "comm/gloo/backend.h"
#include "comm/rendezvous.h"

#include <ATen/ATen.h>

#include <map>

namespace braid::detail {
namespace {

template <typename T>
at::Tensor as_bytes(const std::vector<T>& items) {
  const at::Tensor bytes = at::empty({static_cast<int64_t>(items.size() * sizeof(T))}, at::kByte);
  std::memcpy(bytes.data_ptr(), items.data(), bytes.nbytes());
  return bytes;
}

/// What the lanes work with. It lasts as long as any of them.
struct GlooLinks {
  Roster roster;
  c10::intrusive_ptr<c10d::Backend> backend;
  std::optional<TwoLevels> two_levels;

  void carry_out(const Request& request, Lane& lane, uint64_t number) const {
    std::vector<Call> calls;
    if (request.operation == Operation::Send) {
      calls = start(
          {.operation = Operation::Send, .inputs = {as_bytes<Header>({Header::of(request)})}, .peer = request.peer});
    } else {
      compare_headers(request, lane, number);
    }
    lane.mark_met();
    if (request.operation != Operation::Barrier && !(two_levels && two_levels->carry_out(request, lane))) {
      for (Call& call : start(request)) calls.push_back(std::move(call));
      lane.complete(calls);
    }
    if (request.finish) request.finish();
  }

  std::vector<Call> start(const Request& request) const { return start_gloo_calls(*backend, request); }

  void compare_headers(const Request& request, Lane& lane, uint64_t number) const {
    const auto trade = [&](Request trading, const std::vector<Header>& expected) {
      const at::Tensor found = trading.outputs.emplace_back(as_bytes(expected));
      lane.complete(start(trading));
      for (int i = 0; i < std::ssize(expected); ++i) {
        const int peer = trading.operation == Operation::Recv ? request.peer : i;
        expected[i].expect(static_cast<const Header*>(found.const_data_ptr())[i], peer, roster, request.operation,
                           number);
      }
    };
    const Header own = Header::of(request);
    if (request.operation == Operation::Recv) return trade({.operation = Operation::Recv, .peer = request.peer}, {own});
    const Caller dissenter = find_dissenter(*backend, lane, own);
    own.expect(dissenter.header, static_cast<int>(dissenter.rank), roster, request.operation, number);
    if (request.operation != Operation::AllToAll) return;

    const auto parts = [](const std::vector<int64_t>& bytes) {
      std::vector<Header> headers(bytes.size());
      std::ranges::transform(bytes, headers.begin(), Header::of_part);
      return headers;
    };
    const std::vector<int64_t> one_each(roster.size(), sizeof(Header));
    trade({.operation = Operation::AllToAll,
           .inputs = {as_bytes(parts(request.input_bytes))},
           .output_bytes = one_each,
           .input_bytes = one_each},
          parts(request.output_bytes));
  }
};

class GlooTransport final : public Transport, public std::enable_shared_from_this<GlooTransport> {
 public:
  explicit GlooTransport(std::shared_ptr<GlooLinks> links) : links_(std::move(links)), roster_(links_->roster) {}

  ~GlooTransport() override {
    const auto deadline = roster_.session->deadline();
    const auto patient = [&] {
      return !timed_out_ && !roster_.session->abandoning() && RunningClock::now() < deadline;
    };
    for (auto& [key, lane] : lanes_) {
      while (key.first != Operation::Recv && patient() && !lane.drain(kWatchInterval)) continue;
    }
    // A rank must not wait for a collective that its peers may never join, nor for a peer that may never connect.
    const bool is_lazy = roster_.is_large();
    for (auto next = lanes_.begin(); next != lanes_.end();) {
      const auto lane = next++;
      if ((lane->first != kCollectives && !is_lazy) || lane->second.drain({})) continue;
      std::thread([lane = lanes_.extract(lane), links = links_]() mutable { lane = {}; }).detach();
    }
  }

  Future start(Request request) override {
    const Operation operation = request.operation;
    const LaneKey key = lane_of(request);
    if (key != kCollectives && links_->two_levels) {
      if (auto local = links_->two_levels->start_locally(request)) return *local;
    }
    const std::scoped_lock lock(mutex_);
    Lane& lane = lanes_.try_emplace(key, key != kCollectives).first->second;
    const Lane::Ticket ticket = lane.add(std::bind_front(&GlooLinks::carry_out, links_, std::move(request)));
    return Future([self = shared_from_this(), ticket, operation, key] { self->wait(ticket, operation, key.second); });
  }

 private:
  void wait(const Lane::Ticket& ticket, Operation operation, int peer) {
    Session& session = *roster_.session;
    const auto where = [&] {
      std::vector<int> others;
      for (int rank = 0; rank < roster_.size(); ++rank) {
        if (rank == peer || (peer < 0 && rank != roster_.rank)) others.push_back(rank);
      }
      return fmt::format("{}{} in {}", others.size() > 1 ? "one of " : "", roster_.describe(others),
                         roster_.describe(operation, ticket.number));
    };
    const auto await = [&, deadline = session.deadline()](const std::shared_future<void>& event) {
      while (event.wait_for(kWatchInterval) != std::future_status::ready) {
        session.throw_if_aborted();
        if (!timed_out_ && RunningClock::now() < deadline) continue;
        timed_out_ = true;
        session.time_out(where());
      }
    };
    {
      const Timeline::Scope idle(Timeline::Kind::Waiting, "waiting");
      await(ticket.met);
    }
    await(ticket.done);
    try {
      ticket.done.get();
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      session.fail(Alarm::Kind::Loss, fmt::format("rank {} lost {}: {}", session.rank, where(), plain_message(error)));
    }
  }

  const std::shared_ptr<GlooLinks> links_;
  const Roster& roster_;
  std::mutex mutex_;
  std::map<LaneKey, Lane> lanes_;
  std::atomic<bool> timed_out_ = false;
};

}  // namespace

std::shared_ptr<Transport> make_gloo_transport(Roster roster, c10::intrusive_ptr<c10d::Backend> backend,
                                               std::optional<TwoLevels> two_levels) {
  const auto links = std::make_shared<GlooLinks>();
  links->roster = std::move(roster);
  links->backend = std::move(backend);
  links->two_levels = std::move(two_levels);
  return std::make_shared<GlooTransport>(links);
}

}  // namespace braid::detail
