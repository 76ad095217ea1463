#include "config/degrees.h"

#include <fmt/format.h>

namespace braid::train {

int64_t Degrees::ranks() const {
  int64_t product = 1;
  for (const Axis& axis : kAxes) product *= this->*axis.degree;
  return product;
}

int64_t Degrees::data_ranks() const {
  int64_t product = 1;
  for (const Axis& axis : kAxes) product *= axis.splits_batch ? this->*axis.degree : 1;
  return product;
}

std::string Degrees::describe() const {
  std::string text;
  for (const Axis& axis : kAxes) {
    if (axis.degree == &Degrees::cp && cp == 1) continue;
    text += fmt::format("{}{} {}", text.empty() ? "" : " x ", axis.name, this->*axis.degree);
  }
  return ep > 1 ? fmt::format("{}, ep {}", text, ep) : text;
}

}  // namespace braid::train
