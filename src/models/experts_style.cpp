#include <braid/error.h>
#include <braid/models/experts.h>

#include "nn/parameter_state.h"

#include <fmt/ranges.h>

namespace braid {

void TensorParallelExperts::apply(const StyleSite& site) const {
  const auto own = site.module.named_parameters();
  const auto cut = [&](const std::string& name, int64_t dim) {
    if (!own.contains(name) || own[name].dim() != 3) {
      throw UsageError(
          "TensorParallelExperts needs a parameter '{}' of 3 dimensions in '{}', which has [{}]; list the module's "
          "stacked weights in the style's colwise and rowwise",
          name, site.name, fmt::join(own.keys(), ", "));
    }
    site.shard(Parameter(own[name], detail::qualified_name(site.name, name)), dim, even_part);
  };
  for (const std::string& name : colwise) cut(name, 1);
  for (const std::string& name : rowwise) cut(name, 2);
}

}  // namespace braid
