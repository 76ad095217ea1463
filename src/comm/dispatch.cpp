#include "comm/dispatch.h"

#include <braid/monitor/timeline.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

namespace braid::detail {
namespace {

/// Stands contiguous copies on `device` in for the tensors that are not such.
void use_stand_ins(Request& request, at::Device device) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  const auto fits = [device](const at::Tensor& tensor) { return tensor.is_contiguous() && tensor.device() == device; };
  for (auto& input : request.inputs) {
    if (!fits(input)) input = input.to(device).contiguous();
  }
  Tensors copies;
  for (auto& output : request.outputs) {
    if (fits(output)) continue;
    request.finished.push_back(std::exchange(output, output.to(device).contiguous()));
    copies.push_back(output);
  }
  if (!copies.empty()) request.finish = [originals = request.finished, copies] { copy_each(originals, copies); };
}

/// Casts each input of an all-gather into this rank's part of its output, from where the transport then takes it.
void cast_into_outputs(Request& request, int rank) {
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    at::Tensor& input = request.inputs[i];
    if (input.dtype() == request.outputs[i].dtype()) continue;
    const at::Tensor part = request.outputs[i].detach().view(-1).narrow(0, rank * input.numel(), input.numel());
    copy_each({part}, {input});
    input = part;
  }
}

Future start_on(Transport& transport, at::Device device, const Connection& connection, Request request) {
  const Roster& roster = connection.roster;
  const std::shared_ptr<Record>& record = roster.session->record;
  const int peer = is_transfer(request.operation) ? roster.world_ranks[request.peer] : -1;
  const Record::Entry entry = record->begin(connection.group_log, to_string(request.operation), peer);
  const Timeline::Scope starting(Timeline::Kind::Communication, [&] { return entry.describe(); });
  use_stand_ins(request, device);
  const auto is_like_first = [&](const at::Tensor& output) {
    return output.dtype() == request.outputs.front().dtype();
  };
  if (request.casts_inputs() && (device.is_cpu() || !std::ranges::all_of(request.outputs, is_like_first)))
    cast_into_outputs(request, roster.rank);
  request.entry = entry;
  return Future([record, entry, done = transport.start(std::move(request))] {
    const Timeline::Scope finishing(Timeline::Kind::Communication, [&] { return entry.describe(); });
    const Record::Waiting waiting(*record, entry);
    done.wait();
  });
}

bool is_empty(const Request& request) { return request.outputs.empty() && request.inputs.empty(); }

}  // namespace

void copy_each(const Tensors& outputs, const Tensors& inputs) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  for (size_t i = 0; i < inputs.size(); ++i) outputs[i].copy_(inputs[i].reshape(outputs[i].sizes()));
}

Future dispatch(const Connection& connection, Request request) {
  const Session& session = *connection.roster.session;
  session.communicators->throw_if_aborted();
  const auto start_on_host =
      std::bind_front(start_on, std::ref(*connection.transport), at::kCPU, std::cref(connection));
  if (!connection.device_transport) return start_on_host(std::move(request));

  Request on_device = request;
  for (const auto list : {&Request::outputs, &Request::inputs}) {
    std::erase_if(on_device.*list, [](const at::Tensor& tensor) { return tensor.is_cpu(); });
    std::erase_if(request.*list, [](const at::Tensor& tensor) { return !tensor.is_cpu(); });
  }
  if (is_empty(on_device)) return start_on_host(std::move(request));
  const auto start_on_device = [&] {
    return start_on(*connection.device_transport, session.device, connection, std::move(on_device));
  };
  if (is_empty(request)) return start_on_device();
  const Future on_host = start_on_host(std::move(request));
  return Future::of_parts(on_host, start_on_device());
}

}  // namespace braid::detail
