#pragma once

#include <braid/schedule/simulator.h>

#include <string>
#include <string_view>

namespace braid::schedule {

/// The timeline as lines of at most `width` characters (40 at least), one for each rank, with dots for idle time.
/// Actions have their names if that takes few bands of lines; a longer step is shrunk to one band of kind letters.
std::string to_text(const Simulation& simulation, int width);

/// The timeline as an SVG picture. `title` is plain text.
std::string to_svg(const Simulation& simulation, std::string_view title);

}  // namespace braid::schedule
