// The caller's tensors are registered in a tree of empty modules, which `DataParallel` then wraps as any model.

#include <braid/comm/control.h>
#include <braid/data_parallel/data_parallel.h>

#include "c_api/handles.h"

#include <torch/nn/module.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

namespace braid::c_api {
namespace {

using Module = torch::nn::Module;
using TensorsByName = std::vector<std::pair<std::string, at::Tensor>>;

struct Ddp {
  Ddp(std::shared_ptr<Module> model, const Group& group, DataParallelOptions options)
      : wrapper(std::move(model), group, std::move(options)) {}

  DataParallel<Module> wrapper;
  std::unique_ptr<DataParallelBase::NoSync> no_sync;
};

/// `list` is the name of the parameter `given`. `taken` has the names that are in use.
TensorsByName read_tensors(const braid_named_tensor* given, size_t count, std::string_view list,
                           std::set<std::string>& taken) {
  TensorsByName tensors;
  for (size_t i = 0; i < count; ++i) {
    const braid_named_tensor& entry = (&required(given, list))[i];
    const std::string name = &required(entry.name, fmt::format("{}[{}].name", list, i));
    if (("." + name + ".").find("..") != std::string::npos) {
      throw UsageError("{}[{}].name is '{}', but must be words with single dots between them", list, i, name);
    }
    if (!taken.insert(name).second) throw UsageError("two tensors are named '{}'; give each its own name", name);
    tensors.emplace_back(name, tensor_of(entry.tensor, fmt::format("the tensor of '{}'", name)));
  }
  return tensors;
}

void check_trainable(const TensorsByName& parameters, const TensorsByName& buffers) {
  for (const auto& [name, tensor] : parameters) {
    if (tensor.is_leaf()) continue;
    throw UsageError("parameter '{}' is the result of an operation, and gets no gradient; pass the model's own tensor",
                     name);
  }
  for (const auto& [name, tensor] : buffers) {
    if (tensor.requires_grad()) throw UsageError("buffer '{}' requires a gradient; list it as a parameter", name);
  }
  if (std::ranges::none_of(parameters, [](const auto& entry) { return entry.second.requires_grad(); })) {
    throw UsageError(
        "none of the {} parameters requires a gradient. To average gradients that the program computes by itself, use "
        "braid_all_reduce",
        parameters.size());
  }
}

/// A binding may keep its parameters in a hash table, whose order differs from process to process.
void take_order_of_rank_zero(TensorsByName& parameters, const Group& group) {
  std::string own;
  for (const auto& [name, tensor] : parameters) own += name + '\0';
  std::istringstream names(broadcast_text(group, own));
  std::map<std::string, size_t> places;
  for (std::string name; std::getline(names, name, '\0');) places.emplace(name, places.size());
  std::ranges::stable_sort(parameters, {}, [&](const auto& entry) {
    const auto found = places.find(entry.first);
    return found == places.end() ? places.size() : found->second;
  });
}

class ModuleTree {
 public:
  const std::shared_ptr<Module>& root() { return module_at(""); }

  /// The module that holds the tensor `name`, and the tensor's name in that module.
  std::pair<Module&, std::string> place_of(const std::string& name) {
    const size_t dot = name.rfind('.');
    if (dot == std::string::npos) return {*root(), name};
    return {*module_at(name.substr(0, dot)), name.substr(dot + 1)};
  }

 private:
  const std::shared_ptr<Module>& module_at(const std::string& path) {
    std::shared_ptr<Module>& module = modules_[path];
    if (module) return module;
    module = std::make_shared<Module>("Tensors");
    if (path.empty()) return module;
    const auto [parent, name] = place_of(path);
    parent.register_module(name, module);
    return module;
  }

  std::map<std::string, std::shared_ptr<Module>> modules_;
};

std::shared_ptr<Module> model_of(const TensorsByName& parameters, const TensorsByName& buffers) {
  ModuleTree tree;
  for (const auto& [path, tensor] : parameters) {
    const auto [module, name] = tree.place_of(path);
    module.register_parameter(name, tensor, tensor.requires_grad());
  }
  for (const auto& [path, tensor] : buffers) {
    const auto [module, name] = tree.place_of(path);
    module.register_buffer(name, tensor);
  }
  return tree.root();
}

DataParallelOptions ddp_options(const braid_ddp_options* given) {
  DataParallelOptions options;
  if (given == nullptr) return options;
  if (given->bucket_bytes != 0) options.bucket_bytes = given->bucket_bytes;
  if (given->sum_gradients != 0) options.reduce = Reduce::Sum;
  options.broadcast_buffers = given->keep_own_buffers == 0;
  return options;
}

}  // namespace

extern "C" {

braid_status braid_ddp_create(const braid_group* group, const braid_named_tensor* parameters, size_t parameter_count,
                              const braid_named_tensor* buffers, size_t buffer_count, const braid_ddp_options* options,
                              braid_ddp** ddp) {
  return guarded(__func__, [&] {
    braid_ddp*& place = cleared(ddp, "ddp");
    const Group ranks = group_of(group);
    TensorsByName own_parameters;
    TensorsByName own_buffers;
    run_on_all_ranks(ranks, [&] {
      std::set<std::string> taken;
      own_parameters = read_tensors(parameters, parameter_count, "parameters", taken);
      own_buffers = read_tensors(buffers, buffer_count, "buffers", taken);
      check_trainable(own_parameters, own_buffers);
    });
    take_order_of_rank_zero(own_parameters, ranks);
    hand_out(place, std::make_shared<Ddp>(model_of(own_parameters, own_buffers), ranks, ddp_options(options)));
  });
}

braid_status braid_ddp_no_sync(braid_ddp* ddp, int enabled) {
  return guarded(__func__, [&] {
    const auto found = object_of<Ddp>(ddp, "ddp");
    found->no_sync.reset();
    // NOLINTNEXTLINE(modernize-make-unique): a NoSync cannot be moved.
    if (enabled != 0) found->no_sync.reset(new DataParallelBase::NoSync(found->wrapper.no_sync()));
  });
}

braid_status braid_ddp_set_weight(braid_ddp* ddp, double weight) {
  return guarded(__func__, [&] { object_of<Ddp>(ddp, "ddp")->wrapper.set_weight(weight); });
}

braid_status braid_ddp_free(braid_ddp* ddp) {
  return guarded(__func__, [&] { free_handle(ddp, "ddp"); });
}

}  // extern "C"

}  // namespace braid::c_api
