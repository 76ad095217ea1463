#include <braid/nn/device.h>

#include <ATen/ATen.h>

namespace braid {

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

}  // namespace braid
