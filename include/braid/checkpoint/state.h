#pragma once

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

/// What a checkpoint holds, by name. A state only refers to what is added: saving reads it, and loading writes to it.
/// Each rank adds what it has, once the model is distributed.
class State {
 public:
  /// Parameters, under their own names. The last two take the buffers as well, and save those of a
  /// model's first replica, as DDP keeps those of rank 0.
  State& add(const Parameters& parameters);
  State& add(const Layers& layers);
  State& add(const torch::nn::Module& module);

  /// An optimiser's moments, step counts and numeric options, such as the learning rate, as
  /// `<prefix>.<parameter>.<field>`. Loading replaces those options, as PyTorch's `load_state_dict` does.
  State& add(AdamW& optimizer, const std::string& prefix = "optimizer");
  /// The same for SGD, Adam, AdamW, Adagrad or RMSprop, over the `local_tensors` of some of `parameters`.
  State& add(torch::optim::Optimizer& optimizer, const Parameters& parameters, const std::string& prefix = "optimizer");
  /// The step count of a scheduler such as `StepLR`. The rate that it has set is saved with the optimiser.
  State& add(torch::optim::LRScheduler& scheduler, const std::string& name = "scheduler");

  /// Values of your own. A tensor is loaded in place, and so must have the shape that was saved. Saving throws if two
  /// ranks have different values under one name: put the rank in the name of a value that is each rank's own.
  State& add(const std::string& name, const at::Tensor& tensor);
  State& add(const std::string& name, int64_t& value);
  State& add(const std::string& name, double& value);
  State& add(const std::string& name, std::string& value);
  /// A tensor that is laid out as `like.local()` is, such as an average of the weights.
  State& add(const std::string& name, const at::Tensor& box, const Parameter& like);

  /// The general form of the above.
  struct Entry {
    /// What this rank has. It may be undefined if there is a `set`.
    std::function<at::Tensor()> get;
    /// Takes a new tensor, or an undefined one if that was saved. Without it, loading writes to what `get` returns.
    std::function<void(at::Tensor)> set;
    /// The parameter whose box it shares. Without one it is whole, and `set` gets any shape that was saved.
    std::optional<Parameter> like;
    /// Whether saving checks that all ranks that have the entry have the same value. Without it the lowest's is saved.
    bool compared = false;
    /// Whether a checkpoint may lack the entry, which loading then leaves as it is.
    bool optional = false;
  };
  State& add(const std::string& name, Entry entry);

  /// Stores a UTF-8 text about the checkpoint in its manifest, such as the settings that it was trained with. Rank 0's
  /// text is saved. Loading a state leaves annotations alone: `read_annotations` returns them.
  State& annotate(const std::string& name, std::string text);

  /// Gives the files of a checkpoint these permissions, less the umask. By default they are readable and writable.
  State& set_permissions(std::filesystem::perms permissions);

  std::filesystem::perms permissions() const { return permissions_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& annotations() const { return annotations_; }

 private:
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> annotations_;
  std::filesystem::perms permissions_{0666};
};

}  // namespace braid
