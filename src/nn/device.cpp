#include "torch_internals/device.h"

#include <braid/nn/device.h>

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <unordered_map>

namespace braid {
namespace {

at::Tensor pinned_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true)).copy_(tensor, /*non_blocking=*/true);
}

Future download(Tensors& tensors, at::Device from) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.is_cpu()) continue;
    if (tensor.device() != from)
      throw UsageError("copy_async takes the tensors of one GPU, but got {} and {}", from.str(), tensor.device().str());
    tensor = pinned_copy(tensor);
  }
  const auto copied = std::make_shared<c10::Event>(from.type());
  copied->record(detail::current_stream(from));
  return Future([copied] { copied->synchronize(); });
}

Future upload(Tensors& tensors, at::Device to) {
  // One stream for all calls, since the allocator keeps a pool for each.
  thread_local std::unordered_map<at::Device, c10::Stream> streams;
  if (!streams.contains(to)) streams.emplace(to, detail::high_priority_stream(to));
  const c10::Stream stream = streams.at(to);
  Tensors uploads;
  for (at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu()) {
      tensor = tensor.to(to);
      continue;
    }
    const c10::StreamGuard on_stream(stream);
    // Also if the tensor is pinned itself, so that the caller may fill it again at once.
    uploads.push_back(tensor = pinned_copy(tensor).to(to, /*non_blocking=*/true));
  }
  const auto copied = std::make_shared<c10::Event>(to.type());
  copied->record(stream);
  return Future([copied, uploads, device = stream.device()] {
    const c10::Stream waiter = detail::current_stream(device);
    copied->block(waiter);
    for (const at::Tensor& tensor : uploads) detail::record_stream(tensor, waiter);
  });
}

}  // namespace

void to_device(const Layers& layers, at::Device device) {
  const auto move = [device](const at::Tensor& tensor, bool has_value) {
    if (!tensor.defined() || tensor.device() == device) return;
    const at::Tensor values = tensor.variable_data();
    tensor.set_data(has_value ? values.to(device) : at::empty(values.sizes(), values.options().device(device)));
  };
  for (Layer layer : layers) {
    layer.when_built([move](const Layer& built) {
      for (const Parameter& parameter : built.parameters()) move(parameter.tensor(), parameter.has_value());
      for (const at::Tensor& buffer : built.module().buffers()) move(buffer, true);
    });
  }
}

Future copy_async(Tensors& tensors, at::Device device) {
  const auto away = std::ranges::find_if(tensors, [&](const at::Tensor& tensor) { return tensor.device() != device; });
  if (away == tensors.end()) return {};
  return device.is_cpu() ? download(tensors, away->device()) : upload(tensors, device);
}

}  // namespace braid
