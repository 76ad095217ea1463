#include "checkpoint/excerpts.h"

#include <algorithm>
#include <set>

namespace braid::detail {

bool boxes_meet(const Manifest::Box& box, at::IntArrayRef offsets, at::IntArrayRef sizes) {
  for (size_t dim = 0; dim < box.sizes.size(); ++dim) {
    if (std::max(box.offsets[dim], offsets[dim]) >=
        std::min(box.offsets[dim] + box.sizes[dim], offsets[dim] + sizes[dim]))
      return false;
  }
  return true;
}

Excerpts::Excerpts(const Manifest& whole) : whole_(whole) {
  for (const auto& [name, tensor] : whole.tensors) {
    if (tensor.boxes.size() < 2 || tensor.shape.empty()) continue;
    Index& index = indices_[name];
    for (size_t dim = 0, most = 0; dim < tensor.shape.size(); ++dim) {
      std::set<int64_t> offsets;
      for (const Manifest::Box& box : tensor.boxes) offsets.insert(box.offsets[dim]);
      if (offsets.size() > most) std::tie(index.dim, most) = std::pair(dim, offsets.size());
    }
    for (const Manifest::Box& box : tensor.boxes) {
      index.boxes.emplace(box.offsets[index.dim], &box);
      index.longest = std::max(index.longest, box.sizes[index.dim]);
    }
  }
}

Manifest Excerpts::of(const std::vector<Wish>& wishes) const {
  Manifest excerpt;
  for (const auto& [name, is_box, offsets, sizes] : wishes) {
    const auto found = whole_.tensors.find(name);
    if (found == whole_.tensors.end()) continue;
    const Manifest::Tensor& tensor = found->second;
    std::vector<Manifest::Box>& boxes = (excerpt.tensors[name] = {tensor.dtype, tensor.shape}).boxes;
    if (!is_box || !indices_.contains(name)) {
      boxes = tensor.boxes;
    } else if (offsets.size() == tensor.shape.size()) {
      const auto& [dim, longest, sorted] = indices_.at(name);
      for (auto box = sorted.upper_bound(offsets[dim] - longest);
           box != sorted.end() && box->first < offsets[dim] + sizes[dim]; ++box) {
        if (boxes_meet(*box->second, offsets, sizes)) boxes.push_back(*box->second);
      }
    }
    for (const Manifest::Box& box : boxes) {
      if (const auto file = whole_.files.find(box.file); file != whole_.files.end()) excerpt.files.insert(*file);
    }
  }
  return excerpt;
}

}  // namespace braid::detail
