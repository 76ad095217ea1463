#include "report/chart.h"

#include "support/markup.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace braid::report {
namespace {

/// From a range of values to one of pixels, with round ticks.
struct Axis {
  double least = INFINITY;
  double most = -INFINITY;
  double first_pixel = 0;
  double last_pixel = 0;

  void cover(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  double pixel(double value) const {
    return first_pixel + ((last_pixel - first_pixel) * (value - least) / (most - least));
  }

  /// Widens the range to whole ticks, of at least `finest`, and returns them.
  std::vector<double> make_ticks(double finest) {
    constexpr double kTicks = 5;
    const double rough = std::max({(most - least) / kTicks, finest, std::abs(most) * 1e-3, 1e-30});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    const double first = std::floor(least / step);
    std::vector<double> ticks = {first * step};
    while (ticks.size() < 2 || (ticks.back() < most && ticks.size() < 2 * kTicks)) {
      ticks.push_back((first + static_cast<double>(ticks.size())) * step);
    }
    least = ticks.front();
    most = ticks.back();
    return ticks;
  }
};

std::vector<Point> averaged(const std::vector<Point>& points, size_t most) {
  const size_t run = (points.size() + most - 1) / most;
  std::vector<Point> means;
  for (size_t first = 0; first < points.size(); first += run) {
    const size_t count = std::min(run, points.size() - first);
    Point& mean = means.emplace_back();
    for (size_t i = first; i < first + count; ++i) {
      mean.step += points[i].step / static_cast<double>(count);
      mean.value += points[i].value / static_cast<double>(count);
    }
  }
  return means;
}

}  // namespace

std::string line_chart(const std::vector<Curve>& curves, bool from_zero) {
  constexpr size_t kMostPoints = 400;
  constexpr size_t kMostDots = 40;
  Axis x{.first_pixel = 60, .last_pixel = 420};
  Axis y{.first_pixel = 190, .last_pixel = 10};
  std::vector<Curve> drawn = curves;
  for (Curve& curve : drawn) {
    curve.points = averaged(curve.points, kMostPoints);
    for (const Point& point : curve.points) {
      x.cover(point.step);
      y.cover(point.value);
    }
  }
  if (x.least > x.most) return "<p class=none>None so far.</p>";
  if (from_zero) y.cover(0);

  std::string svg = R"(<svg viewBox="0 0 440 215" role="img">)";
  for (const double tick : y.make_ticks(0)) {
    svg += fmt::format(R"(<path class=grid d="M{} {:.1f}H{}"/><text x={} y={:.1f} text-anchor=end>{:.6g}</text>)",
                       x.first_pixel, y.pixel(tick), x.last_pixel, x.first_pixel - 6, y.pixel(tick) + 4, tick);
  }
  for (const double tick : x.make_ticks(1)) {
    svg += fmt::format("<text x={:.1f} y=208 text-anchor=middle>{:.0f}</text>", x.pixel(tick), tick);
  }
  for (const auto& [name, colour, points] : drawn) {
    std::string line;
    for (const auto& [step, value] : points) {
      line += fmt::format("{:.1f},{:.1f} ", x.pixel(step), y.pixel(value));
      if (points.size() > kMostDots) continue;
      svg += fmt::format(R"(<circle cx={:.1f} cy={:.1f} r=2.5 fill="{}"><title>step {}: {:.6g}</title></circle>)",
                         x.pixel(step), y.pixel(value), colour, step, value);
    }
    svg += fmt::format(R"(<polyline stroke="{}" points="{}"><title>{}</title></polyline>)", colour, line,
                       detail::markup_text(name));
  }
  return svg + "</svg>";
}

}  // namespace braid::report
