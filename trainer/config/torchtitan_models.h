#pragma once

#include "config/torchtitan_keys.h"

#include <string>
#include <utility>
#include <vector>

namespace braid::train {

/// One of torchtitan's model flavours, in braid's keys.
struct TorchtitanFlavor {
  std::string name;  ///< The value of `model.flavor`.
  /// The keys of braid's `model` section that give the flavour's sizes, without the section's name.
  std::vector<std::pair<std::string, int64_t>> sizes;
  /// The other keys of that section, which choose the family and its settings.
  std::vector<std::pair<std::string, std::string>> settings;
  bool has_experts = false;
  bool masks_documents = false;  ///< Whether a token attends only to its own document.
  /// Whether its routers have a softmax and a bias, which none of braid's families has.
  bool has_foreign_router = false;
};

/// The values of `model.name` that braid has, the default first.
std::vector<std::string> torchtitan_model_names();

/// The flavours of one of those models, the default first. `seq_len` decides whether DeepSeek-V3 scales its RoPE.
std::vector<TorchtitanFlavor> torchtitan_flavors(const std::string& model, TorchtitanVersion version, int64_t seq_len);

}  // namespace braid::train
