#include "checkpoint/save.h"

#include <braid/comm/control.h>

#include "checkpoint/safetensors.h"
#include "support/json.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace braid::detail {
namespace {

namespace fs = std::filesystem;

Manifest::Tensor describe(const std::string& name, const State::Entry& entry, const at::Tensor& own) {
  if (!own.defined()) return {};
  const auto& like = entry.like;
  if (like && own.sizes() != like->local().sizes()) {
    throw UsageError("'{}' has shape {}, but this rank's box of '{}' has {}", name, own.sizes().vec(), like->name(),
                     like->local().sizes().vec());
  }
  if (like && !like->has_value()) throw UsageError("parameter '{}' has no value to save yet", like->name());
  Manifest::Tensor tensor{own.scalar_type(), like ? like->shape().vec() : own.sizes().vec()};
  // In an offer, a box has a file if any rank that holds it may write it.
  if (own.numel() > 0) {
    tensor.boxes.push_back(
        {like ? "any" : "", like ? like->offsets().vec() : std::vector<int64_t>(own.dim()), own.sizes().vec()});
  }
  return tensor;
}

std::string checksum_of_value(const at::Tensor& tensor) {
  if (!tensor.defined()) return "";
  const at::Tensor dense = tensor.detach().cpu().contiguous();
  return fmt::format("{} {} {}", c10::toString(dense.scalar_type()), dense.sizes().vec(),
                     checksum({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()}));
}

/// Rank 0's plan of who writes what. A parameter's box goes to the rank that holds it and has the least to write so
/// far. Any other tensor goes to the lowest rank that has it.
class Writers {
 public:
  explicit Writers(const std::vector<std::string>& offers) : loads_(offers.size()) {
    for (int rank = 0; rank < std::ssize(offers); ++rank) {
      const Manifest offered = Manifest::from_json(offers[rank], "an offer");
      for (const auto& [name, value] : offered.annotations) compare(name, value, rank);
      for (const auto& [name, tensor] : offered.tensors) offer(name, tensor, rank);
    }
  }

  /// Throws unless some rank has offered each of the tensors.
  void expect(const std::vector<std::string>& names) const {
    for (const std::string& name : names) {
      if (tensors_.contains(name)) continue;
      throw UsageError(
          "'{}' belongs to another rank of a pipeline, and no rank's state has it; add the same layers on "
          "every rank, and save over the group of all ranks",
          name);
    }
  }

  /// Chooses a writer for every box. Returns the names of the tensors of which each rank writes its box.
  std::vector<std::vector<std::string>> assign() {
    std::vector<std::vector<std::string>> names(loads_.size());
    for (const auto& [name, offered] : tensors_) {
      const Manifest::Tensor& tensor = offered.first;
      int64_t covered = 0;
      for (const auto& [offsets, holders] : offered.boxes) {
        const int64_t elements = c10::multiply_integers(holders.box.sizes);
        const int writer = *std::ranges::min_element(holders.ranks, {}, [this](int holder) { return loads_[holder]; });
        loads_[writer] += elements;
        covered += elements;
        names[writer].push_back(name);
      }
      if (tensor.defined() && covered != c10::multiply_integers(tensor.shape)) {
        throw UsageError("the ranks hold {} elements of '{}', whose shape is {}; save over the group of all ranks",
                         covered, name, tensor.shape);
      }
    }
    return names;
  }

  /// The dtype and the shape of every tensor that any rank has, without boxes.
  std::map<std::string, Manifest::Tensor> tensors() const {
    std::map<std::string, Manifest::Tensor> all;
    for (const auto& [name, offered] : tensors_) all[name] = {offered.first.dtype, offered.first.shape};
    return all;
  }

 private:
  struct Holders {
    Manifest::Box box;
    std::vector<int> ranks;
  };
  struct Offered {
    Manifest::Tensor first;
    std::map<std::vector<int64_t>, Holders> boxes;
  };

  void compare(const std::string& name, const std::string& value, int rank) {
    const auto& [first_value, first_rank] = values_.try_emplace(name, value, rank).first->second;
    if (value == first_value) return;
    throw UsageError(
        "'{}' differs between ranks {} and {}, but a checkpoint holds one value for each name; give all ranks the "
        "same value, or add it under the name that braid::per_rank makes",
        name, first_rank, rank);
  }

  void offer(const std::string& name, const Manifest::Tensor& tensor, int rank) {
    Offered& offered = tensors_[name];
    if (!offered.first.defined()) offered.first = tensor;
    for (const Manifest::Box& box : tensor.boxes) {
      const bool any_may_write = !box.file.empty();
      if (any_may_write && (tensor.shape != offered.first.shape || tensor.dtype != offered.first.dtype)) {
        throw UsageError("'{}' has another shape or dtype on rank {} than on a lower one", name, rank);
      }
      Holders& holders = offered.boxes.try_emplace(box.offsets, Holders{box}).first->second;
      if (any_may_write || holders.ranks.empty()) holders.ranks.push_back(rank);
    }
  }

  std::map<std::string, Offered> tensors_;
  std::map<std::string, std::pair<std::string, int>> values_;  // Of compared entries, with the first rank to have each.
  std::vector<int64_t> loads_;
};

void commit(const std::vector<std::string>& shares, const fs::path& partial, const fs::path& folder, mode_t mode) {
  Manifest whole;
  for (const std::string& text : shares) {
    Manifest share = Manifest::from_json(text, "a share");
    whole.files.merge(share.files);
    whole.annotations.merge(share.annotations);
    for (auto& [name, tensor] : share.tensors) {
      auto& boxes = whole.tensors.try_emplace(name, Manifest::Tensor{tensor.dtype, tensor.shape}).first->second.boxes;
      boxes.insert(boxes.end(), tensor.boxes.begin(), tensor.boxes.end());
    }
  }
  for (const auto& [name, file] : whole.files) {
    if (!fs::exists(partial / name))
      throw UsageError("rank 0 cannot see '{}'; all ranks must share a file system", (partial / name).string());
  }
  DurableFile manifest(partial / kManifestFile, mode);
  manifest.append(whole.to_json());
  manifest.finish();
  flush_to_disk(partial);
  rename_durably(partial, folder);
}

}  // namespace

Share::Share(const State& state, const Group& world, bool copy) : mode_(static_cast<mode_t>(state.permissions())) {
  NamedTensors own;
  Manifest offer;  // Its annotations are the checksums of the compared entries.
  std::string offer_text;
  std::string left_to_others;
  // On GPUs, this is where a rank learns at the latest that its state comes from collectives that did not match.
  if (!world.device().is_cpu()) world.barrier().wait();
  run_on_all_ranks(world, [&] {
    for (const auto& [name, entry] : state.entries()) {
      offer.tensors[name] = describe(name, entry, own[name] = entry.get());
      if (entry.compared && world.size() > 1) offer.annotations[name] = checksum_of_value(own[name]);
    }
    offer_text = offer.to_json();
    left_to_others = nlohmann::json(state.left_to_others(world)).dump();
  });

  const std::vector<std::string> offers = gather_text(world, offer_text);
  const std::vector<std::string> expectations = gather_text(world, left_to_others);
  std::vector<std::string> assignments;
  run_on_rank_zero(world, [&] {
    Writers writers(offers);
    for (const std::string& names : expectations)
      writers.expect(nlohmann::json::parse(names).get<std::vector<std::string>>());
    for (const auto& names : writers.assign()) assignments.push_back(nlohmann::json(names).dump());
    manifest_ = {.tensors = writers.tensors(), .annotations = state.annotations()};
  });

  for (const nlohmann::json& assigned : nlohmann::json::parse(scatter_text(world, assignments))) {
    const auto name = assigned.get<std::string>();
    manifest_.tensors[name] = offer.tensors.at(name);
    const at::Tensor box = own[name].detach();
    boxes_[name] =
        box.to(box.options().device(at::kCPU), /*non_blocking=*/false, copy, at::MemoryFormat::Contiguous).contiguous();
  }
}

void Share::write_file(const fs::path& path) {
  nlohmann::json places = nlohmann::json::object();
  for (const auto& [name, box] : boxes_) places[name]["saved_offsets"] = manifest_.tensors[name].boxes[0].offsets;
  const std::string header = safetensors_header(
      boxes_,
      {{"format", "pt"}, {"DCP_VERSION", "1.0"}, {"DCP_SHARDING_INFO", places.dump()}, {"braid", kManifestFile}});

  DurableFile file(path, mode_);
  file.append(header);
  for (const auto& [name, bytes] : in_file_order(boxes_)) {
    Manifest::Box& box = manifest_.tensors[name].boxes[0];
    box.file = path.filename();
    for (size_t at = 0; at < bytes.size(); at += kChecksumBytes) {
      box.checksums.push_back(checksum(bytes.substr(at, kChecksumBytes)));
      file.append(bytes.substr(at, kChecksumBytes));
    }
  }
  file.finish();
  manifest_.files[path.filename()] = {file.size(), checksum(header)};
}

void Share::write(const fs::path& folder, const Group& world) {
  const fs::path partial = partial_name(folder);
  run_on_rank_zero(world, [&] {
    if (fs::exists(folder)) throw UsageError("'{}' exists already; save to a new folder", folder.string());
    std::error_code error;
    fs::remove_all(partial, error);
    if (fs::create_directories(partial, error); error)
      throw Error("cannot create '{}': {}", partial.string(), error.message());
  });
  try {
    std::string share;
    run_on_all_ranks(world, [&] {
      if (!boxes_.empty())
        write_file(partial / fmt::format("shard-{:05}-model-00001-of-00001.safetensors", world.rank() + 1));
      share = manifest_.to_json();
    });
    const std::vector<std::string> shares = gather_text(world, share);
    run_on_rank_zero(world, [&] { commit(shares, partial, folder, mode_); });
  } catch (const Error&) {
    std::error_code ignored;
    if (world.rank() == 0) fs::remove_all(partial, ignored);
    throw;
  }
}

}  // namespace braid::detail
