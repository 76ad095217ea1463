#include <braid/nn/recompute.h>

#include "autograd/recomputation.h"

namespace braid {

void recompute(const Layer& layer, Recompute mode) { recompute(Layers{layer}, mode); }

void recompute(const Layers& layers, Recompute mode) {
  if (mode == Recompute::None) return;
  for (Layer layer : layers) {
    layer.when_built([mode](Layer& built) {
      const auto buffers = [module = built.module().shared_from_this()] { return module->buffers(); };
      built.wrap([&](Layer::Forward inner) {
        return std::bind_front(detail::call_recomputed,
                               std::make_shared<const detail::RecomputedFunction>(detail::RecomputedFunction{
                                   built.name(), std::move(inner), buffers, mode == Recompute::Selective}));
      });
    });
  }
}

}  // namespace braid
