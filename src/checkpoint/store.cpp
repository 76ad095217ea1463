#include "checkpoint/store.h"

#include <braid/checkpoint/checkpoint.h>

#include "support/files.h"
#include "support/json.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace braid::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// The index of `folder`, if its weights are those of an index. save_pretrained removes the files of an earlier save
/// but not its index, so an index without its files is not a second set of weights.
fs::path index_in(const fs::path& folder) {
  fs::path index = folder / kIndexFile;
  if (!fs::exists(index)) return {};
  if (!fs::exists(folder / kSingleFile)) return index;
  const std::vector<fs::path> files = indexed_safetensors(index);
  if (std::ranges::count(files, folder / kSingleFile) > 0) return index;
  if (!std::ranges::all_of(files, [](const fs::path& file) { return fs::exists(file); }) || files.empty()) return {};
  throw UsageError("'{}' has two sets of weights, {} and the files of {}; move the older one out of the folder",
                   folder.string(), kSingleFile, kIndexFile);
}

std::vector<fs::path> unindexed_files(const fs::path& folder) {
  if (fs::exists(folder / kSingleFile)) return {folder / kSingleFile};
  std::vector<fs::path> files;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == ".safetensors") files.push_back(entry.path());
  }
  if (error) throw UsageError("cannot read the folder '{}': {}", folder.string(), error.message());
  if (files.empty()) throw UsageError("'{}' has no safetensors file; save_pretrained writes them", folder.string());
  std::ranges::sort(files);
  return files;
}

// The part of `tensor`, which begins at `own`, that also lies in the box of `sizes` at `offsets`.
at::Tensor overlap(at::Tensor tensor, at::IntArrayRef own, at::IntArrayRef offsets, at::IntArrayRef sizes) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t start = offsets[dim] - own[dim];
    tensor = tensor.slice(dim, std::max<int64_t>(start, 0), std::max<int64_t>(start + sizes[dim], 0));
  }
  return tensor;
}

bool is_possible(const std::vector<int64_t>& shape) {
  constexpr size_t kMostDimensions = 64;
  int64_t bytes = sizeof(double);
  return shape.size() <= kMostDimensions && std::ranges::all_of(shape, [&bytes](int64_t size) {
           return size >= 0 && !c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes);
         });
}

bool lies_in(const Manifest::Box& box, const std::vector<int64_t>& shape) {
  if (box.offsets.size() != shape.size() || box.sizes.size() != shape.size()) return false;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.offsets[dim] < 0 || box.sizes[dim] < 0 || box.sizes[dim] > shape[dim] - box.offsets[dim]) return false;
  }
  return true;
}

bool boxes_meet(const Manifest::Box& box, at::IntArrayRef offsets, at::IntArrayRef sizes) {
  for (size_t dim = 0; dim < box.sizes.size(); ++dim) {
    if (std::max(box.offsets[dim], offsets[dim]) >=
        std::min(box.offsets[dim] + box.sizes[dim], offsets[dim] + sizes[dim]))
      return false;
  }
  return true;
}

}  // namespace

TensorStore::TensorStore(fs::path folder) : folder_(std::move(folder)) {
  const fs::path file = folder_ / kManifestFile;
  std::error_code unreadable;
  if (fs::exists(file, unreadable) && !fs::exists(folder_ / "config.json", unreadable)) {
    list_ = file;
    manifest_ = Manifest::from_json(read_file(file), file);
  } else {
    list_ = index_in(folder_);
    for (const fs::path& path : list_.empty() ? unindexed_files(folder_) : indexed_safetensors(list_))
      describe_plain_file(path);
  }
  for (const auto& [name, tensor] : manifest_.tensors) check_tiled(name, tensor);
}

std::vector<fs::path> TensorStore::files() const {
  std::set<fs::path> paths;
  if (!list_.empty()) paths.insert(list_);
  for (const auto& [name, file] : manifest_.files) paths.insert(folder_ / name);
  for (const auto& [name, file] : opened_) paths.insert(folder_ / name);
  return {paths.begin(), paths.end()};
}

void TensorStore::describe_plain_file(const fs::path& path) {
  const std::string file = path.filename();
  const Safetensors& contents = opened_[file] = read_safetensors(path);
  if (contents.metadata.contains("braid"))
    throw DamagedCheckpoint("'{}' is missing", (folder_ / kManifestFile).string());
  const auto sharding = contents.metadata.find("DCP_SHARDING_INFO");
  nlohmann::json places =
      sharding == contents.metadata.end() ? nlohmann::json() : parse_json_object(sharding->second, path);

  for (const auto& [name, stored] : contents.tensors) {
    Manifest::Box box{file, std::vector<int64_t>(stored.dim()), stored.sizes().vec()};
    const nlohmann::json offsets =
        places[name].is_object() ? places[name]["saved_offsets"] : nlohmann::json(box.offsets);
    const auto is_offset = [](const nlohmann::json& item) {
      return item.is_number_integer() && item >= 0 && item <= INT32_MAX;
    };
    Manifest::Tensor& tensor =
        manifest_.tensors.try_emplace(name, Manifest::Tensor{stored.scalar_type(), box.sizes}).first->second;
    if (!offsets.is_array() || offsets.size() != box.sizes.size() || !std::ranges::all_of(offsets, is_offset) ||
        tensor.shape.size() != box.sizes.size() || tensor.dtype != stored.scalar_type()) {
      throw UsageError("tensor '{}' in '{}' does not fit its offsets, or its other parts", name, path.string());
    }
    box.offsets = offsets.get<std::vector<int64_t>>();
    for (size_t dim = 0; dim < box.sizes.size(); ++dim) {
      tensor.shape[dim] = std::max(tensor.shape[dim], box.offsets[dim] + std::min(box.sizes[dim], INT64_MAX / 2));
    }
    for (const Manifest::Box& other : tensor.boxes) {
      if (!boxes_meet(other, box.offsets, box.sizes)) continue;
      throw UsageError("tensor '{}' is there twice in '{}', in {} and in {}; move the older file out of the folder",
                       name, folder_.string(), other.file, file);
    }
    tensor.boxes.push_back(std::move(box));
  }
}

void TensorStore::check_tiled(const std::string& name, const Manifest::Tensor& tensor) const {
  // Each box is in a file of its own, which is opened before room is made for the whole. So files bound all memory.
  int64_t covered = 0;
  std::set<std::string> files;
  bool sound = is_possible(tensor.shape);
  for (const Manifest::Box& box : tensor.boxes) {
    const bool checked = opened_.contains(box.file) || !box.checksums.empty();
    sound = sound && checked && lies_in(box, tensor.shape) && fs::path(box.file).filename() == box.file &&
            files.insert(box.file).second &&
            !__builtin_add_overflow(covered, c10::multiply_integers(box.sizes), &covered);
  }
  if (!sound) throw DamagedCheckpoint("tensor '{}' in '{}' has an impossible shape or part", name, folder_.string());
  if (!tensor.defined() || covered == c10::multiply_integers(tensor.shape)) return;
  throw UsageError(
      "the files in '{}' hold {} elements of tensor '{}', whose shape is {}; is one missing, or there twice?",
      folder_.string(), covered, name, tensor.shape);
}

at::Tensor TensorStore::stored_box(const std::string& name, const Manifest::Box& box) {
  const fs::path path = folder_ / box.file;
  if (!opened_.contains(box.file)) {
    Safetensors contents;
    try {
      contents = read_safetensors(path);
    } catch (const UsageError& error) {
      throw DamagedCheckpoint("{}", error.what());
    }
    const Manifest::File& expected = manifest_.files[box.file];
    if (contents.size != expected.bytes || checksum(contents.header) != expected.header_checksum) {
      throw DamagedCheckpoint("the size or the header of '{}' has changed", path.string());
    }
    opened_[box.file] = std::move(contents);
  }
  const at::Tensor& stored = opened_[box.file].tensors[name];
  if (!stored.defined() || stored.sizes() != at::IntArrayRef(box.sizes)) {
    throw DamagedCheckpoint("'{}' lacks its part of tensor '{}'", path.string(), name);
  }
  return stored;
}

void TensorStore::verify(const std::string& name, at::IntArrayRef offsets, at::IntArrayRef sizes) {
  for (const Manifest::Box& box : manifest_.tensors.at(name).boxes) {
    if (box.checksums.empty() || !boxes_meet(box, offsets, sizes)) continue;
    const at::Tensor stored = stored_box(name, box);
    const at::Tensor wanted = overlap(stored, box.offsets, offsets, sizes);
    const std::string_view bytes(static_cast<const char*>(stored.const_data_ptr()), stored.nbytes());
    const int64_t first = wanted.storage_offset() * wanted.element_size();
    const int64_t end =
        first + at::detail::computeStorageNbytes(wanted.sizes(), wanted.strides(), wanted.element_size());
    for (int64_t run = first / kChecksumBytes; run * kChecksumBytes < end; ++run) {
      if (run < std::ssize(box.checksums) &&
          checksum(bytes.substr(run * kChecksumBytes, kChecksumBytes)) == box.checksums[run])
        continue;
      throw DamagedCheckpoint("tensor '{}' in '{}' does not match its checksum", name, (folder_ / box.file).string());
    }
  }
}

void TensorStore::read(const std::string& name, at::IntArrayRef offsets, const at::Tensor& box) {
  const at::NoGradGuard no_grad;
  for (const Manifest::Box& stored : manifest_.tensors.at(name).boxes) {
    if (!boxes_meet(stored, offsets, box.sizes())) continue;
    overlap(box, offsets, stored.offsets, stored.sizes)
        .copy_(overlap(stored_box(name, stored), stored.offsets, offsets, box.sizes()));
  }
}

at::Tensor TensorStore::whole(const std::string& name) {
  const Manifest::Tensor& tensor = manifest_.tensors.at(name);
  const std::vector<int64_t> origin(tensor.shape.size());
  verify(name, origin, tensor.shape);
  if (tensor.boxes.size() == 1) return stored_box(name, tensor.boxes[0]);
  if (!tensor.defined()) return {};
  at::Tensor joined = at::empty(tensor.shape, tensor.dtype);
  read(name, origin, joined);
  return joined;
}

}  // namespace braid::detail
