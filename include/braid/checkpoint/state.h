#pragma once

/// \file
/// The list of what a checkpoint saves and loads.

#include <braid/nn/layer.h>
#include <braid/optim/adamw.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace braid {

/// What a checkpoint holds, by name. A `State` only refers to the things that are added to it: saving reads them, and
/// loading writes to them. Each rank adds what it has, after the model is distributed.
class State {
 public:
  /// Adds parameters under their own names. Each rank of a pipeline saves and loads only those of its own stages.
  State& add(const Parameters& parameters);
  /// Adds the layers' parameters and buffers. A checkpoint holds the buffers of the first replica, as DDP keeps those
  /// of rank 0.
  State& add(const Layers& layers);
  /// Adds a module's parameters and buffers, as the overload for layers does.
  State& add(const torch::nn::Module& module);
  /// Adds a TorchScript module's parameters and buffers, under the names that they have in Python.
  State& add(const torch::jit::Module& module);

  /// Adds an optimiser's moments, step counts and numeric options, such as the learning rate, under the names
  /// `PREFIX.PARAMETER.FIELD`. Loading replaces those options, as PyTorch's `load_state_dict` does.
  State& add(Optimizer& optimizer, const std::string& prefix = "optimizer");

  /// Adds LibTorch's SGD, Adam, AdamW, Adagrad or RMSprop, made from the `local_tensors` of some of `parameters`.
  State& add(torch::optim::Optimizer& optimizer, const Parameters& parameters, const std::string& prefix = "optimizer");

  /// Adds the step count of a scheduler such as `StepLR`. The rate that the scheduler has set is saved with the
  /// optimiser.
  State& add(torch::optim::LRScheduler& scheduler, const std::string& name = "scheduler");

  /// Adds a value of your own. A tensor is loaded in place, and so must have the shape that was saved. Saving throws if
  /// two ranks have different values under one name. `per_rank` makes the name for a value that is each rank's own.
  State& add(const std::string& name, const at::Tensor& tensor);
  /// Adds an integer, such as the epoch. The variable must outlive the state, and have the same value on all ranks.
  State& add(const std::string& name, int64_t& value);
  /// Adds a number, such as the best loss. The variable must outlive the state, and have the same value on all ranks.
  State& add(const std::string& name, double& value);
  /// Adds a string of any length. The variable must outlive the state, and have the same value on all ranks.
  State& add(const std::string& name, std::string& value);

  /// Adds a tensor that is laid out as `like.local()` is, such as an average of the weights.
  State& add(const std::string& name, const at::Tensor& box, const Parameter& like);

  /// The general form of all that a `State` holds.
  struct Entry {
    /// Returns this rank's value, which may be undefined if the entry has a `set`.
    std::function<at::Tensor()> get;
    /// Takes a new tensor, or an undefined one if that was saved. Without `set`, loading writes to what `get` returns.
    std::function<void(at::Tensor)> set;
    /// The parameter whose box the value has. Without one the value is whole, and `set` gets any shape that was saved.
    std::optional<Parameter> like;
    /// Whether saving checks that all ranks that have the entry have the same value. Otherwise the lowest rank's value
    /// is saved.
    bool compared = false;
    /// Whether a checkpoint may lack the entry, which loading then leaves as it is.
    bool optional = false;
  };
  /// Adds a value that is read and written through the functions of `entry`.
  State& add(const std::string& name, Entry entry);

  /// Stores a UTF-8 text about the checkpoint in its manifest, such as the settings that it was trained with. Rank 0's
  /// text is saved. Loading a state leaves annotations alone: `read_annotations` returns them.
  State& annotate(const std::string& name, std::string text);

  /// Gives the files of a checkpoint these permissions, less the umask. By default they are readable and writable.
  State& set_permissions(std::filesystem::perms permissions);

  /// Whether `Checkpoints` and a `FailureSaver` remove no older checkpoint when they save this state. Set it while the
  /// run may be diverging. The next save of a state that is not provisional removes the surplus.
  State& set_provisional(bool provisional);

  /// What `set_provisional` has set, or false.
  bool is_provisional() const { return provisional_; }
  /// The permissions that `set_permissions` has set, or 0666.
  std::filesystem::perms permissions() const { return permissions_; }
  /// The entries that this rank saves and loads.
  std::map<std::string, Entry> entries() const;

  /// The names of the entries that this rank leaves to other ranks of a pipeline. Throws a UsageError if it leaves them
  /// whole layers, and `world` lacks some of those ranks.
  std::vector<std::string> left_to_others(const Group& world) const;
  /// The texts that `annotate` has stored, by name.
  const std::map<std::string, std::string>& annotations() const { return annotations_; }

 private:
  /// The parameter or buffer to which an entry belongs.
  struct Owner {
    at::Tensor tensor;
    bool named_directly = false;  // Otherwise the tensor has come with its layer or module.

    bool is_on_other_ranks() const;
  };

  void set_owner(const std::string& prefix, const Parameter& parameter);
  State& add_model(const Parameters& parameters, const NamedTensors& buffers);

  std::map<std::string, Entry> entries_;
  std::map<std::string, Owner> owners_;
  std::vector<Group> pipelines_;  // The groups that run the deferred layers which this rank has left out.
  std::map<std::string, std::string> annotations_;
  std::filesystem::perms permissions_{0666};
  bool provisional_ = false;
};

/// The name for a value that each rank of `group` has its own of, such as the state of its random generator. Only a
/// group of the same size can load such values.
inline std::string per_rank(const std::string& name, const Group& group) {
  return fmt::format("{}.rank{}of{}", name, group.rank(), group.size());
}

}  // namespace braid
