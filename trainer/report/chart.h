#pragma once

#include "report/run.h"

#include <string>
#include <vector>

namespace braid::report {

struct Curve {
  std::string name;
  std::string colour;
  std::vector<Point> points;
};

/// Curves over the steps, as SVG. Long ones are averaged down to about a point for each pixel.
std::string line_chart(const std::vector<Curve>& curves, bool from_zero);

}  // namespace braid::report
