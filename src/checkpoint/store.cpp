#include <braid/checkpoint/safetensors.h>

#include "checkpoint/excerpts.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "support/files.h"
#include "support/json.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace braid {
namespace {

namespace fs = std::filesystem;
using detail::boxes_meet;
using detail::Manifest;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// The index of `folder`, if its weights are those of an index. save_pretrained removes the files of an earlier save
/// but not its index, so an index without its files is not a second set of weights.
fs::path index_in(const fs::path& folder) {
  fs::path index = folder / kIndexFile;
  if (!fs::exists(index)) return {};
  if (!fs::exists(folder / kSingleFile)) return index;
  const std::vector<fs::path> files = detail::indexed_safetensors(index);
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

}  // namespace

/// The manifest of a folder, and the files that have been opened.
class TensorStore::Files {
 public:
  explicit Files(std::filesystem::path folder);
  Files(std::filesystem::path folder, Manifest excerpt) : folder_(std::move(folder)), manifest_(std::move(excerpt)) {}

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  std::vector<std::filesystem::path> paths() const;

  /// The tensor `name`. Throws a UsageError if there is none, or if the box is not inside it.
  const Manifest::Tensor& find(const std::string& name) const;
  const Manifest::Tensor& find(const std::string& name, at::IntArrayRef offsets, at::IntArrayRef sizes) const;

  /// A view of `box` in its file, which is opened and compared with the manifest on first use.
  at::Tensor stored_box(const std::string& name, const Manifest::Box& box);

 private:
  void describe_plain_file(const std::filesystem::path& path);
  void check_tiled(const std::string& name, const Manifest::Tensor& tensor) const;

  std::filesystem::path folder_;
  std::filesystem::path list_;  // The manifest or the index, if there is one.
  Manifest manifest_;
  std::map<std::string, detail::Safetensors> opened_;
};

TensorStore::Files::Files(fs::path folder) : folder_(std::move(folder)) {
  const fs::path file = folder_ / detail::kManifestFile;
  std::error_code unreadable;
  if (fs::exists(file, unreadable) && !fs::exists(folder_ / "config.json", unreadable)) {
    list_ = file;
    manifest_ = Manifest::read(folder_);
  } else {
    list_ = index_in(folder_);
    for (const fs::path& path : list_.empty() ? unindexed_files(folder_) : detail::indexed_safetensors(list_))
      describe_plain_file(path);
  }
  for (const auto& [name, tensor] : manifest_.tensors) check_tiled(name, tensor);
}

std::vector<fs::path> TensorStore::Files::paths() const {
  std::set<fs::path> paths;
  if (!list_.empty()) paths.insert(list_);
  for (const auto& [name, file] : manifest_.files) paths.insert(folder_ / name);
  for (const auto& [name, file] : opened_) paths.insert(folder_ / name);
  return {paths.begin(), paths.end()};
}

void TensorStore::Files::describe_plain_file(const fs::path& path) {
  const std::string file = path.filename();
  const detail::Safetensors& contents = opened_[file] = detail::read_safetensors(path);
  if (contents.metadata.contains("braid"))
    throw DamagedCheckpoint("'{}' is missing", (folder_ / detail::kManifestFile).string());
  const auto sharding = contents.metadata.find("DCP_SHARDING_INFO");
  nlohmann::json places =
      sharding == contents.metadata.end() ? nlohmann::json() : detail::parse_json_object(sharding->second, path);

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

void TensorStore::Files::check_tiled(const std::string& name, const Manifest::Tensor& tensor) const {
  // Each box is in a file of its own, which is opened before room is made for the whole. So files bound all memory.
  int64_t covered = 0;
  std::set<std::string> files;
  bool valid = is_possible(tensor.shape);
  for (const Manifest::Box& box : tensor.boxes) {
    const bool checked = opened_.contains(box.file) || !box.checksums.empty();
    valid = valid && checked && lies_in(box, tensor.shape) && fs::path(box.file).filename() == box.file &&
            files.insert(box.file).second &&
            !__builtin_add_overflow(covered, c10::multiply_integers(box.sizes), &covered);
  }
  if (!valid) throw DamagedCheckpoint("tensor '{}' in '{}' has an impossible shape or part", name, folder_.string());
  if (!tensor.defined() || covered == c10::multiply_integers(tensor.shape)) return;
  throw UsageError(
      "the files in '{}' hold {} elements of tensor '{}', whose shape is {}; is one missing, or there twice?",
      folder_.string(), covered, name, tensor.shape);
}

at::Tensor TensorStore::Files::stored_box(const std::string& name, const Manifest::Box& box) {
  const fs::path path = folder_ / box.file;
  if (!opened_.contains(box.file)) {
    detail::Safetensors contents;
    try {
      contents = detail::read_safetensors(path);
    } catch (const UsageError& error) {
      throw DamagedCheckpoint("{}", error.what());
    }
    const Manifest::File& expected = manifest_.files[box.file];
    if (contents.size != expected.bytes || detail::checksum(contents.header) != expected.header_checksum) {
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

const Manifest::Tensor& TensorStore::Files::find(const std::string& name) const {
  const auto found = manifest_.tensors.find(name);
  if (found != manifest_.tensors.end()) return found->second;
  throw UsageError("'{}' has no tensor '{}'; TensorStore::tensors lists those that it has", folder_.string(), name);
}

const Manifest::Tensor& TensorStore::Files::find(const std::string& name, at::IntArrayRef offsets,
                                                 at::IntArrayRef sizes) const {
  const Manifest::Tensor& tensor = find(name);
  if (lies_in({.offsets = offsets.vec(), .sizes = sizes.vec()}, tensor.shape)) return tensor;
  throw UsageError("a box of sizes {} at offsets {} is not inside tensor '{}' of '{}', whose shape is {}", sizes.vec(),
                   offsets.vec(), name, folder_.string(), tensor.shape);
}

TensorStore::TensorStore(fs::path folder) : TensorStore(std::make_unique<Files>(std::move(folder))) {}

TensorStore detail::open_excerpt(fs::path folder, Manifest excerpt) {
  return TensorStore(std::make_unique<TensorStore::Files>(std::move(folder), std::move(excerpt)));
}

const Manifest& detail::manifest_of(const TensorStore& store) { return store.files_->manifest(); }

TensorStore::TensorStore(std::unique_ptr<Files> files) : files_(std::move(files)) {
  for (const auto& [name, tensor] : files_->manifest().tensors) tensors_[name] = {tensor.dtype, tensor.shape};
}

TensorStore::TensorStore(TensorStore&& other) noexcept = default;
TensorStore& TensorStore::operator=(TensorStore&& other) noexcept = default;
TensorStore::~TensorStore() = default;

const fs::path& TensorStore::folder() const { return files_->folder(); }

std::vector<fs::path> TensorStore::files() const { return files_->paths(); }

void TensorStore::verify(const std::string& name, at::IntArrayRef offsets, at::IntArrayRef sizes) {
  for (const Manifest::Box& box : files_->find(name, offsets, sizes).boxes) {
    if (box.checksums.empty() || !boxes_meet(box, offsets, sizes)) continue;
    const at::Tensor stored = files_->stored_box(name, box);
    const at::Tensor wanted = overlap(stored, box.offsets, offsets, sizes);
    const std::string_view bytes(static_cast<const char*>(stored.const_data_ptr()), stored.nbytes());
    const int64_t first = wanted.storage_offset() * wanted.element_size();
    int64_t end = first + wanted.element_size();
    for (int64_t dim = 0; dim < wanted.dim(); ++dim)
      end += (wanted.size(dim) - 1) * wanted.stride(dim) * wanted.element_size();
    for (int64_t run = first / detail::kChecksumBytes; run * detail::kChecksumBytes < end; ++run) {
      if (run < std::ssize(box.checksums) &&
          detail::checksum(bytes.substr(run * detail::kChecksumBytes, detail::kChecksumBytes)) == box.checksums[run])
        continue;
      throw DamagedCheckpoint("tensor '{}' in '{}' does not match its checksum", name, (folder() / box.file).string());
    }
  }
}

void TensorStore::read(const std::string& name, at::IntArrayRef offsets, const at::Tensor& box) {
  const at::NoGradGuard no_grad;
  for (const Manifest::Box& stored : files_->find(name, offsets, box.sizes()).boxes) {
    if (!boxes_meet(stored, offsets, box.sizes())) continue;
    overlap(box, offsets, stored.offsets, stored.sizes)
        .copy_(overlap(files_->stored_box(name, stored), stored.offsets, offsets, box.sizes()));
  }
}

at::Tensor TensorStore::whole(const std::string& name) {
  const Manifest::Tensor& tensor = files_->find(name);
  const std::vector<int64_t> origin(tensor.shape.size());
  verify(name, origin, tensor.shape);
  if (tensor.boxes.size() == 1) return files_->stored_box(name, tensor.boxes[0]);
  if (!tensor.defined()) return {};
  at::Tensor joined = at::empty(tensor.shape, tensor.dtype);
  read(name, origin, joined);
  return joined;
}

}  // namespace braid
