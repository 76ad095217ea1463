#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Finds the parameters that several ranks of a pipeline have under one name. Places each as replicated over those
/// ranks with a partial gradient, and gives it the value that it has on the first. Collective.
void tie_across_ranks(const Parameters& parameters, const Group& group);

}  // namespace braid::detail
