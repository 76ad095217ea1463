#include "checkpoint/save.h"

#include <braid/comm/control.h>

#include "checkpoint/safetensors.h"
#include "checkpoint/writers.h"
#include "support/json.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {

namespace fs = std::filesystem;

Share::Share(const std::map<std::string, State::Entry>& entries, const std::vector<std::string>& names, bool copy,
             mode_t mode)
    : mode_(mode) {
  for (const std::string& name : names) {
    const State::Entry& entry = entries.at(name);
    const at::Tensor own = entry.get();
    Manifest::Tensor& tensor = manifest_.tensors[name];
    if (!own.defined()) continue;
    tensor = {own.scalar_type(), entry.like ? entry.like->shape().vec() : own.sizes().vec()};
    if (own.numel() == 0) continue;
    tensor.boxes = {
        {"", entry.like ? entry.like->offsets().vec() : std::vector<int64_t>(own.dim()), own.sizes().vec()}};
    boxes_[name] = own.detach()
                       .to(own.options().device(at::kCPU), /*non_blocking=*/false, copy, at::MemoryFormat::Contiguous)
                       .contiguous();
  }
}

Share Share::assign(const State& state, const Group& world, bool copy) {
  // On GPUs, this is where a rank learns at the latest that its state comes from collectives that did not match.
  if (!world.device().is_cpu()) world.barrier().wait();
  std::map<std::string, State::Entry> entries = state.entries();
  Offer offer;
  run_on_all_ranks(world, [&] {
    for (auto& [name, entry] : entries) {
      entry.get = [own = entry.get()] { return own; };
      offer.add(name, entry, entry.get(), /*compares=*/world.size() > 1);
    }
    offer.expected = state.left_to_others(world);
  });
  Share share(entries, assign_writers(offer, world), copy, static_cast<mode_t>(state.permissions()));
  if (world.rank() == 0) share.annotate(state.annotations());
  return share;
}

std::string Share::write_file(const fs::path& folder, int rank) {
  if (boxes_.empty()) return manifest_.to_json();
  const fs::path path = folder / fmt::format("shard-{:05}-model-00001-of-00001.safetensors", rank + 1);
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
  return manifest_.to_json();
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
    run_on_all_ranks(world, [&] { share = write_file(partial, world.rank()); });
    const std::vector<std::string> shares = gather_text(world, share);
    run_on_rank_zero(world, [&] { commit(shares, partial, folder, mode_); });
  } catch (const Error&) {
    std::error_code ignored;
    if (world.rank() == 0) fs::remove_all(partial, ignored);
    throw;
  }
}

void commit(const std::vector<std::string>& shares, const fs::path& partial, const fs::path& folder, mode_t mode) {
  Manifest whole;
  for (const std::string& text : shares) {
    Manifest share = Manifest::from_json(text, "a share");
    whole.files.merge(share.files);
    whole.annotations.merge(share.annotations);
    for (auto& [name, tensor] : share.tensors) {
      Manifest::Tensor& joined = whole.tensors[name];
      if (!joined.defined()) joined = {tensor.dtype, tensor.shape};
      std::ranges::move(tensor.boxes, std::back_inserter(joined.boxes));
    }
  }
  for (const auto& [name, tensor] : whole.tensors) {
    int64_t missing = tensor.defined() ? c10::multiply_integers(tensor.shape) : 0;
    for (const Manifest::Box& box : tensor.boxes) missing -= c10::multiply_integers(box.sizes);
    if (missing != 0) throw Error("the ranks have left out {} elements of '{}'", missing, name);
  }
  for (const auto& [name, file] : whole.files) {
    if (!fs::exists(partial / name))
      throw UsageError("not every rank can see '{}'; all ranks must share a file system", (partial / name).string());
  }
  DurableFile manifest(partial / kManifestFile, mode);
  manifest.append(whole.to_json());
  manifest.finish();
  flush_to_disk(partial);
  rename_durably(partial, folder);
}

}  // namespace braid::detail
