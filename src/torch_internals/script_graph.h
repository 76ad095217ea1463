#pragma once

#include "torch_internals/script_function.h"

#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>

namespace braid::detail {

/// The `forward` of a TorchScript module as one list of statements, which can be cut into parts. The statements of the
/// functions and submodules that `forward` calls are in the list too, and so are those of a loop over a ModuleList,
/// which TorchScript unrolls. Any other loop, an `if` and a `with` are not divided. Cut i lies before statement i.
class ScriptGraph {
 public:
  /// The statements between two cuts.
  struct Part {
    /// Takes the module, and then the values that cross the first cut, or at cut 0 the arguments of `forward`. Returns
    /// a tuple of the values that cross the second cut, or at the end the result of `forward`.
    ScriptFunction function;
    std::vector<at::Tensor> state;  ///< The tensors among the module's attributes that the statements use.
    int64_t multiplied = 0;         ///< The elements of that state, less those of the embeddings' tables.
  };

  explicit ScriptGraph(const torch::jit::Module& module);

  /// The number of statements, which is also the cut at the end.
  size_t size() const { return statements_.size(); }

  /// The cut before the first call of a submodule, or of one inside it. For a submodule that is never called, the cut
  /// before the first use of one of its attributes. Nothing if there is neither.
  std::optional<size_t> begin_of(const std::string& submodule) const;

  /// Why the two sides of the cut would compute something else in two processes, or nothing if they would not.
  std::optional<std::string> obstacle_to(size_t cut) const;

  Part part(size_t begin, size_t end) const;

 private:
  using Values = std::vector<torch::jit::Value*>;

  struct Attribute {
    c10::IValue value;
    std::set<size_t> uses;     // The statements that use it.
    std::set<size_t> lookups;  // Those in which it is the table of an embedding.
    bool written = false;
  };
  struct Life {
    torch::jit::Value* value = nullptr;
    size_t first_cut = 0;  // The value crosses the cuts from the first to the last.
    size_t last_cut = 0;
  };

  void list_statements();
  void note_aliases(torch::jit::Node* node, size_t statement);
  void note_derivative(torch::jit::Node* node, size_t statement);
  void note_uses(torch::jit::Node* node, size_t statement);
  void note_lives();
  Values roots_of(torch::jit::Value* value) const;
  size_t first_cut_after(const torch::jit::Value* value) const;
  bool is_at_hand(const torch::jit::Value* value) const;
  Values crossing(size_t cut) const;

  torch::jit::Module module_;
  ScriptIr graph_;
  std::vector<torch::jit::Node*> statements_;
  std::vector<size_t> nearest_cut_;            // For each cut, the last one up to it that is inside no `with`.
  std::map<std::string, size_t> first_calls_;  // By the submodule's name.
  std::map<std::string, Attribute> attributes_;
  std::unordered_multimap<const torch::jit::Value*, torch::jit::Value*> sources_;  // What a value may view or hold.
  std::unordered_map<const torch::jit::Node*, size_t> makers_;  // The statement that a node is part of.
  std::vector<std::pair<size_t, size_t>> derivatives_;  // The first and last cut over which forward takes a gradient.
  std::unordered_map<const torch::jit::Value*, size_t> last_uses_;
  std::unordered_map<const torch::jit::Value*, std::pair<size_t, std::string>> last_writes_;  // Of roots.
  std::vector<Life> lives_;
};

}  // namespace braid::detail
