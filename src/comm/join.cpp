// Each way of joining is one `Exchange` over what the program already has.

#include <braid/comm/join.h>
#include <braid/error.h>

#include "comm/introduction.h"
#include "comm/nccl/environment.h"
#include "comm/rendezvous.h"
#include "comm/startup.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <array>
#include <cstring>
#include <span>

namespace braid {
namespace {

using SessionPointer = std::shared_ptr<detail::Session>;

/// A text in a fixed number of bytes, with its sender.
struct Envelope {
  Envelope() = default;
  Envelope(const detail::Session& session, const std::string& content) : rank(session.rank), size(session.size) {
    content.copy(text.data(), detail::kLongestIntroduction);
  }

  int32_t rank = -1;
  int32_t size = 0;
  std::array<char, detail::kLongestIntroduction + 1> text{};
};

SessionPointer open_checked_session(const char* function, int rank, int size, const InitOptions& options) {
  if (rank < 0 || rank >= size) {
    throw UsageError("{} was given rank {} of {} ranks, but needs 0 <= rank < size", function, rank, size);
  }
  return detail::open_session(options, rank, size);
}

Group join_through(const detail::Exchange& exchange, const SessionPointer& session) {
  const detail::Exchange by_itself = [](const std::string& text) { return std::vector{text}; };
  detail::introduce(session->size == 1 ? by_itself : exchange, session);
  // NCCL's settings hold for the whole process, whose other groups may span more hosts than this one.
  const InitOptions& options = session->options;
  if (options.device != at::kCPU && !options.interface.empty()) detail::choose_nccl_interface(options.interface);
  return detail::start_job(session, at::get_num_threads());
}

std::vector<std::string> exchange_by_broadcast(const BroadcastFunction& broadcast, const detail::Session& session,
                                               const std::string& text) {
  std::vector<std::string> texts;
  for (int root = 0; root < session.size; ++root) {
    Envelope envelope = root == session.rank ? Envelope(session, text) : Envelope();
    broadcast(&envelope, sizeof envelope, root);
    if (envelope.rank != root || envelope.text.back() != 0) {
      throw UsageError(
          "init_from_broadcast: rank {} did not get the data of rank {}. The function must copy `bytes` bytes from "
          "rank `root` to all others before it returns, and each process must pass its own rank",
          session.rank, root);
    }
    if (envelope.size != session.size) {
      throw UsageError(
          "init_from_broadcast: rank {} is given {} ranks, but rank {} is given {}; give all the same size",
          session.rank, session.size, root, envelope.size);
    }
    texts.emplace_back(envelope.text.data());
  }
  return texts;
}

std::vector<std::string> exchange_by_all_gather(c10d::Backend& group, at::Device device, detail::Session& session,
                                                const std::string& text) {
  Envelope own(session, text);
  Tensors input{at::from_blob(&own, {sizeof own}, at::kByte).to(device, at::kByte, false, /*copy=*/true)};
  std::vector<Tensors> outputs(1);
  for (int rank = 0; rank < session.size; ++rank) outputs[0].push_back(at::zeros_like(input[0]));
  at::Tensor all;
  try {
    all = detail::call_with_timeout(session, "the other members of the process group to call init_from_process_group",
                                    [work = group.allgather(outputs, input), input, outputs] {
                                      work->wait();
                                      return at::stack(outputs[0]).cpu();
                                    });
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error("rank {} cannot join, because the process group's all-gather failed: {}", session.rank,
                detail::plain_message(error));
  }
  std::vector<std::string> texts;
  for (const Envelope& envelope : std::span(static_cast<const Envelope*>(all.const_data_ptr()), session.size)) {
    texts.emplace_back(envelope.text.data(), strnlen(envelope.text.data(), envelope.text.size()));
  }
  return texts;
}

/// `type` is that of the tensors that `group` carries.
Group join_backend(c10d::Backend& group, at::DeviceType type, std::optional<at::Device> bound,
                   const InitOptions& options) {
  const auto session = open_checked_session("init_from_process_group", group.getRank(), group.getSize(), options);
  if (bound && bound->type() == options.device) session->chosen_gpu = bound->index();
  const at::Device device = bound && bound->type() == type ? *bound : at::Device(type);
  return join_through(std::bind_front(exchange_by_all_gather, std::ref(group), device, std::ref(*session)), session);
}

}  // namespace

Group init_from_store(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const InitOptions& options) {
  if (!store) throw UsageError("init_from_store was given a null store");
  // The store that the ranks are introduced in has a session of its own, since the job moves to braid's.
  const auto lobby = open_checked_session("init_from_store", rank, size, options);
  lobby->store = store;
  if (size > 1) {
    lobby->store = c10::make_intrusive<c10d::PrefixStore>(detail::agree_on_attempt(detail::whole_job(lobby)), store);
    detail::claim_rank(*lobby);
  }
  int round = 0;
  const auto exchange = [&](const std::string& text) {
    return detail::exchange_in_store(detail::whole_job(lobby), fmt::format("introduction/{}", round++), text);
  };
  return join_through(exchange, detail::open_session(options, rank, size));
}

Group init_from_process_group(c10d::ProcessGroup& group, const InitOptions& options) {
  const std::vector<at::Device> devices = group.getDeviceTypes();
  if (devices.empty()) throw UsageError("init_from_process_group was given a ProcessGroup that has no backend");
  const at::DeviceType type = std::ranges::any_of(devices, &at::Device::is_cpu) ? at::kCPU : devices.front().type();
  return join_backend(*group.getBackend(type), type, group.getBoundDeviceId(), options);
}

Group init_from_process_group(c10d::Backend& group, const InitOptions& options) {
  return join_backend(group, group.getBackendName() == "nccl" ? at::kCUDA : at::kCPU, group.getBoundDeviceId(),
                      options);
}

Group init_from_broadcast(const BroadcastFunction& broadcast, int rank, int size, const InitOptions& options) {
  if (!broadcast) throw UsageError("init_from_broadcast was given an empty function");
  const auto session = open_checked_session("init_from_broadcast", rank, size, options);
  return join_through(std::bind_front(exchange_by_broadcast, std::cref(broadcast), std::cref(*session)), session);
}

}  // namespace braid
