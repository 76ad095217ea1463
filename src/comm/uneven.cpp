// The uneven all-gather for ranks that do not know each other's sizes.

#include <braid/comm/group.h>
#include <braid/error.h>

#include "comm/arguments.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <sstream>

namespace braid {
namespace {

/// What a rank tells the others of its input.
struct RowsOffer {
  static RowsOffer parse(const std::string& text) {
    std::istringstream fields(text);
    RowsOffer offer;
    fields >> offer.type >> offer.on_cpu;
    for (int64_t length = 0; fields >> length;) offer.shape.push_back(length);
    return offer;
  }

  /// Whether the input has the shape [0], and so says nothing of the shape of a row.
  bool is_blank() const { return shape == std::vector<int64_t>{0}; }

  bool has_rows_like(const RowsOffer& other) const {
    return type == other.type && on_cpu == other.on_cpu &&
           at::IntArrayRef(shape).slice(1) == at::IntArrayRef(other.shape).slice(1);
  }

  std::string describe() const {
    return fmt::format("{} [{}]{}", c10::toString(static_cast<at::ScalarType>(type)), fmt::join(shape, ", "),
                       on_cpu ? "" : " on the GPU");
  }

  int type = 0;
  bool on_cpu = true;
  std::vector<int64_t> shape;
};

}  // namespace

Tensors Group::all_gather_uneven(const at::Tensor& input) const {
  detail::check_has_rows(input);
  std::vector<RowsOffer> offers;
  std::vector<int64_t> rows;
  for (const std::string& text : all_gather_text(fmt::format("{} {:d} {}", static_cast<int>(input.scalar_type()),
                                                             input.is_cpu(), fmt::join(input.sizes(), " ")))) {
    rows.push_back(offers.emplace_back(RowsOffer::parse(text)).shape.front());
  }
  auto model = std::ranges::find_if_not(offers, &RowsOffer::is_blank);
  if (model == offers.end()) return Tensors(size(), input.new_empty({0}));
  for (int peer = 0; peer < size(); ++peer) {
    if (offers[peer].is_blank() || offers[peer].has_rows_like(*model)) continue;
    throw UsageError(
        "all_gather_uneven: rank {} of group '{}' has {}, but rank {} has {}; only the first dimension may differ",
        model - offers.begin(), name_, model->describe(), peer, offers[peer].describe());
  }

  const bool is_blank = offers[rank()].is_blank();
  const at::Device own_device = is_blank ? (model->on_cpu ? at::kCPU : device_) : input.device();
  std::vector<int64_t> shape = model->shape;
  shape[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  const at::Tensor all = at::empty(shape, at::device(own_device).dtype(static_cast<at::ScalarType>(model->type)));
  all_gather_uneven(all, is_blank ? all.narrow(0, 0, 0) : input, rows).wait();
  return all.split_with_sizes(rows);
}

}  // namespace braid
