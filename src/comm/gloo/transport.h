#pragma once

#include "comm/gloo/two_levels.h"

#include <memory>
#include <optional>

namespace braid::detail {

/// A transport over a Gloo backend that connects the ranks of `roster`.
std::shared_ptr<Transport> make_gloo_transport(Roster roster, c10::intrusive_ptr<c10d::Backend> backend,
                                               std::optional<TwoLevels> two_levels);

}  // namespace braid::detail
