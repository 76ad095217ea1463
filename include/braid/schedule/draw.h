#pragma once

/// \file
/// Pictures of a simulated step.

#include <braid/schedule/simulator.h>

#include <string>
#include <string_view>

namespace braid::schedule {

/// Draws a simulated step as lines of at most `width` characters (40 at least), one for each rank, with dots for idle
/// time. A short step shows each action's name, and may wrap. A longer step is scaled to `width`, and shows only F, B,
/// I and W.
std::string to_text(const Simulation& simulation, int width);

/// Draws a simulated step as an SVG picture. `title` is plain text.
std::string to_svg(const Simulation& simulation, std::string_view title);

}  // namespace braid::schedule
