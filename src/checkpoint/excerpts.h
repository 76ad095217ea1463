#pragma once

// A manifest lists every rank's boxes, so it grows with the job that saved it. If each rank read it, loading would grow
// with the square of the job's size. Rank 0 alone reads it, and sends each rank an excerpt with the boxes that it
// needs.

#include "checkpoint/manifest.h"

namespace braid::detail {

/// What a rank will read of a tensor: a box, or else all of it.
struct Wish {
  std::string name;
  bool is_box = false;
  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;
};

/// Whether `box` has an element in common with the box of `sizes` at `offsets`.
bool boxes_meet(const Manifest::Box& box, at::IntArrayRef offsets, at::IntArrayRef sizes);

class Excerpts {
 public:
  /// `whole` must outlive this object, and its boxes must lie in their tensors.
  explicit Excerpts(const Manifest& whole);

  /// The wished tensors that the manifest has, with the boxes that meet the wishes, and their files.
  Manifest of(const std::vector<Wish>& wishes) const;

 private:
  /// A tensor's boxes, in the order of their offsets along the dimension that has the most different ones.
  struct Index {
    size_t dim = 0;
    int64_t longest = 0;  ///< The largest size of a box along it.
    std::multimap<int64_t, const Manifest::Box*> boxes;
  };

  const Manifest& whole_;
  std::map<std::string, Index> indices_;
};

}  // namespace braid::detail
