#include "checkpoint/writers.h"

#include <braid/comm/control.h>

#include "support/checksum.h"
#include "support/json.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace braid::detail {

// As arrays, since rank 0 reads one for each box of the job.
void to_json(nlohmann::json& json, const Offer::Tensor& tensor) {
  json = {tensor.dtype, tensor.shape, tensor.offsets, tensor.elements, tensor.is_box, tensor.value};
}

void from_json(const nlohmann::json& json, Offer::Tensor& tensor) {
  tensor = {json[0], json[1], json[2], json[3], json[4], json[5]};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Offer, tensors, expected)

namespace {

std::string checksum_of_value(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  const at::Tensor dense = tensor.detach().cpu().contiguous();
  return fmt::format("{} {} {}", c10::toString(dense.scalar_type()), dense.sizes().vec(),
                     checksum({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()}));
}

Offer::Tensor box_of(const Parameter& like, at::ScalarType dtype) {
  return {dtype, like.shape().vec(), like.offsets().vec(), like.local().numel(), /*is_box=*/true};
}

/// Rank 0's plan.
class Writers {
 public:
  explicit Writers(const std::vector<std::string>& offers) : loads_(offers.size()) {
    std::vector<std::string> expected;
    for (int rank = 0; rank < std::ssize(offers); ++rank) {
      const auto offer = nlohmann::json::parse(offers[rank]).get<Offer>();
      for (const auto& [name, tensor] : offer.tensors) add(name, tensor, rank);
      expected.insert(expected.end(), offer.expected.begin(), offer.expected.end());
    }
    for (const std::string& name : expected) {
      if (tensors_.contains(name)) continue;
      throw UsageError(
          "'{}' belongs to another rank of a pipeline, and no rank's state has it; add the same layers on "
          "every rank, and save over the group of all ranks",
          name);
    }
  }

  std::vector<Assignment> assign() {
    std::vector<Assignment> names(loads_.size());
    for (const auto& [name, offered] : tensors_) {
      int64_t covered = 0;
      for (const auto& [offsets, box] : offered.boxes) {
        const int writer = std::ranges::min(box.holders, {}, [this](int holder) { return loads_[holder]; });
        loads_[writer] += box.elements;
        covered += box.elements;
        names[writer].push_back(name);
      }
      // The manifest lists a tensor without elements too.
      if (offered.boxes.empty()) names[offered.first_rank].push_back(name);
      if (is_defined(offered.first) && covered != c10::multiply_integers(offered.first.shape)) {
        throw UsageError("the ranks hold {} elements of '{}', whose shape is {}; save over the group of all ranks",
                         covered, name, offered.first.shape);
      }
    }
    return names;
  }

 private:
  struct Box {
    int64_t elements = 0;
    std::vector<int> holders;
  };
  struct Offered {
    Offer::Tensor first;
    int first_rank = 0;
    std::map<std::vector<int64_t>, Box> boxes;
  };

  static bool is_defined(const Offer::Tensor& tensor) { return tensor.dtype != at::ScalarType::Undefined; }

  void add(const std::string& name, const Offer::Tensor& tensor, int rank) {
    Offered& offered = tensors_.try_emplace(name, Offered{tensor, rank}).first->second;
    if (!tensor.value.empty() && !offered.first.value.empty() && tensor.value != offered.first.value) {
      throw UsageError(
          "'{}' differs between ranks {} and {}, but a checkpoint holds one value for each name; give all ranks the "
          "same value, or add it under the name that braid::per_rank makes",
          name, offered.first_rank, rank);
    }
    if (!is_defined(offered.first) && is_defined(tensor)) offered = {tensor, rank};
    if (tensor.elements == 0) return;
    if (tensor.is_box && (tensor.shape != offered.first.shape || tensor.dtype != offered.first.dtype))
      throw UsageError("'{}' has another shape or dtype on rank {} than on a lower one", name, rank);
    Box& box = offered.boxes.try_emplace(tensor.offsets, Box{tensor.elements}).first->second;
    if (tensor.is_box || box.holders.empty()) box.holders.push_back(rank);
  }

  std::map<std::string, Offered> tensors_;
  std::vector<int64_t> loads_;
};

}  // namespace

void Offer::add(const std::string& name, const State::Entry& entry, const at::Tensor& own, bool compares) {
  Tensor& tensor = tensors[name];
  if (const auto& like = entry.like; like && own.defined()) {
    if (own.sizes() != like->local().sizes()) {
      throw UsageError("'{}' has shape {}, but this rank's box of '{}' has {}", name, own.sizes().vec(), like->name(),
                       like->local().sizes().vec());
    }
    if (!like->has_value()) throw UsageError("parameter '{}' has no value to save yet", like->name());
    tensor = box_of(*like, own.scalar_type());
  } else if (own.defined()) {
    tensor = {own.scalar_type(), own.sizes().vec(), std::vector<int64_t>(own.dim()), own.numel()};
  }
  if (compares && entry.compared) tensor.value = checksum_of_value(own);
}

void Offer::add_place(const std::string& name, const State::Entry& entry) {
  tensors[name] = entry.like ? box_of(*entry.like, entry.like->local().scalar_type()) : Tensor();
}

Assignment assign_writers(const Offer& offer, const Group& world) {
  const std::vector<std::string> offers = gather_text(world, nlohmann::json(offer).dump());
  std::vector<std::string> assignments;
  run_on_rank_zero(world, [&] {
    for (const Assignment& names : Writers(offers).assign()) assignments.push_back(nlohmann::json(names).dump());
  });
  return nlohmann::json::parse(scatter_text(world, assignments));
}

}  // namespace braid::detail
