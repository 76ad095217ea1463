#include <braid/data_parallel/data_parallel.h>

#include "data_parallel/replica.h"
#include "nn/layer_state.h"
#include "nn/replicas.h"
#include "nn/script_values.h"

namespace braid::detail {
namespace {

/// Passes a schedule's events on to a replica, while there is one.
class ReplicaListener : public StepHooks {
 public:
  explicit ReplicaListener(std::weak_ptr<Replica> replica) : replica_(std::move(replica)) {}

  void begin_step() override { tell(&Replica::begin_step); }
  void begin_backward(Pass /*pass*/, bool last) override { tell(&Replica::begin_pass, last); }
  void end_step() override { tell(&Replica::end_step); }

 private:
  template <typename... Args>
  void tell(void (Replica::*event)(Args...), Args... args) {
    if (const auto replica = replica_.lock()) std::invoke(event, *replica, args...);
  }

  std::weak_ptr<Replica> replica_;
};

void add_layers(Replica& replica, const Layers& layers) {
  Replica::Modules modules;
  for (const Layer& layer : layers) modules.push_back(layer.module().shared_from_this());
  replica.add(modules, parameters(layers), named_buffers(layers));
}

Tensors compute_layer(const std::weak_ptr<Replica>& weak, const Layer::Forward& inner, Tensors tensors) {
  const auto replica = weak.lock();
  if (!replica) return inner(std::move(tensors));
  replica->compute([&] { return outputs_in(tensors = inner(std::move(tensors))); });
  return tensors;
}

}  // namespace
}  // namespace braid::detail

namespace braid {

DataParallelBase::DataParallelBase(std::shared_ptr<torch::nn::Module> module, const Group& group,
                                   DataParallelOptions options) {
  if (!module) throw UsageError("DataParallel was given a null module; construct the model first");
  replica_ = std::make_shared<detail::Replica>(group, std::move(options));
  replica_->add({module}, braid::parameters(*module), detail::named_buffers(*module));
}

DataParallelBase::DataParallelBase(Layers layers, const Group& group, DataParallelOptions options)
    : layers_(std::move(layers)) {
  const bool casts = options.compute_dtype.has_value();
  replica_ = std::make_shared<detail::Replica>(group, std::move(options));
  // The layers that are built are compared together, so that a rank with more of them gets an error too.
  Layers built;
  std::ranges::copy_if(layers_, std::back_inserter(built), &Layer::is_built);
  detail::add_layers(*replica_, built);

  const std::weak_ptr<detail::Replica> weak = replica_;
  const auto listener = std::make_shared<detail::ReplicaListener>(weak);
  for (Layer& layer : layers_) {
    detail::listen(layer, listener);
    if (!layer.is_built()) {
      layer.when_built([weak](Layer& deferred) {
        if (const auto replica = weak.lock()) detail::add_layers(*replica, {deferred});
      });
    }
    if (casts)
      layer.wrap(
          [weak](Layer::Forward inner) { return std::bind_front(detail::compute_layer, weak, std::move(inner)); });
  }
}

const std::shared_ptr<detail::Replica>& DataParallelBase::replica() const {
  if (!replica_) throw UsageError("this DataParallel has been moved from; use the one that it was moved to");
  for (const Layer& layer : layers_) layer.module();  // Builds a deferred layer, which then joins the replica.
  return replica_;
}

DataParallelBase::NoSync::NoSync(std::shared_ptr<detail::Replica> replica, bool enabled)
    : replica_(std::move(replica)), synchronized_before_(replica_->synchronizing()) {
  if (enabled) replica_->set_synchronizing(false);
}

DataParallelBase::NoSync::~NoSync() { replica_->set_synchronizing(synchronized_before_); }

void DataParallelBase::set_weight(double weight) { replica()->set_weight(weight); }

void DataParallelBase::add_buffer_hook(BufferHook hook, HookPosition position) {
  replica()->add_buffer_hook(std::move(hook), position);
}

void DataParallelBase::join(const std::function<void()>& loop, const std::function<void()>& update) {
  replica()->join(loop, update);
}

const Parameters& DataParallelBase::parameters() const { return replica()->parameters(); }

void DataParallelBase::run(c10::function_ref<detail::Outputs()> forward) { replica()->run(forward); }

DataParallel<torch::jit::Module>::DataParallel(const ScriptModule& module, const Group& group,
                                               DataParallelOptions options)
    : DataParallelBase(module.is_empty() ? nullptr : module.ptr(), group, std::move(options)), module_(module.ptr()) {
  detail::refuse_frozen_script(module->script());
}

c10::IValue DataParallel<torch::jit::Module>::forward(std::vector<c10::IValue> inputs,
                                                      const torch::jit::Kwargs& keywords) {
  c10::IValue result;
  Tensors tensors;
  run([&] {
    result = module_->forward(std::move(inputs), keywords);
    detail::map_script_tensors(result, [&tensors](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
    return detail::outputs_in(tensors);
  });
  auto next = tensors.begin();
  return detail::map_script_tensors(result, [&next](const at::Tensor& /*old*/) { return *next++; });
}

}  // namespace braid
