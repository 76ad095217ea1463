#include <braid/base/durable.h>
#include <braid/checkpoint/safetensors.h>
#include <braid/train/commands.h>
#include <braid/train/weights.h>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

namespace braid::train {
namespace {

/// Writes tensors to numbered files as they come, so that no more than one file's are in memory.
class ShardedFiles {
 public:
  explicit ShardedFiles(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void add(const std::string& name, const at::Tensor& tensor) {
    constexpr size_t kFileBytes = size_t{2} << 30;
    if (waiting_bytes_ + tensor.nbytes() > kFileBytes) flush();
    waiting_[name] = tensor;
    waiting_bytes_ += tensor.nbytes();
    total_bytes_ += tensor.nbytes();
  }

  /// Gives the files the names that transformers looks for.
  void finish() {
    flush();
    if (files_.size() == 1) return rename(folder_ / "0", folder_ / "model.safetensors");
    nlohmann::json index = {{"metadata", {{"total_size", total_bytes_}}}};
    for (size_t i = 0; i < files_.size(); ++i) {
      const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files_.size());
      rename(folder_ / std::to_string(i), folder_ / file);
      for (const std::string& name : files_[i]) index["weight_map"][name] = file;
    }
    detail::replace_file(folder_ / "model.safetensors.index.json", index.dump(2));
  }

 private:
  void flush() {
    if (waiting_.empty()) return;
    detail::write_safetensors(folder_ / std::to_string(files_.size()), waiting_, {{"format", "pt"}});
    files_.emplace_back();
    for (const auto& [name, tensor] : std::exchange(waiting_, {})) files_.back().push_back(name);
    waiting_bytes_ = 0;
  }

  std::filesystem::path folder_;
  NamedTensors waiting_;
  size_t waiting_bytes_ = 0;
  size_t total_bytes_ = 0;
  std::vector<std::vector<std::string>> files_;
};

void write_weights(const Model& model, at::ScalarType dtype, const std::filesystem::path& folder) {
  StoredWeights weights(model);
  ShardedFiles files(folder);
  std::map<std::string, Tensors> gathering;
  for (const std::string& name : weights.names()) {
    const HubTensor place = model.hub_tensor(name);
    Tensors& parts = gathering.try_emplace(place.name, place.parts).first->second;
    parts[place.part] = weights.read(name).to(dtype);
    if (!parts[place.part].isfinite().all().item<bool>()) {
      throw UsageError("'{}' has values that are not finite in {}; export in float32 or bfloat16", name,
                       c10::toString(dtype));
    }
    if (!std::ranges::all_of(parts, &at::Tensor::defined)) continue;
    const at::Tensor whole = at::cat(gathering.extract(place.name).mapped());
    files.add(place.name, (place.transposed ? whole.t() : whole).contiguous());
  }
  files.finish();
}

}  // namespace

void export_model(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const std::string& dtype) {
  const std::filesystem::path folder = (weakly_canonical(absolute(destination)) / "").parent_path();
  if (exists(folder) && !(is_directory(folder) && is_empty(folder))) {
    throw UsageError("'{}' exists already; export to a new or empty folder", destination.string());
  }
  const Model model = open_model(source);
  const std::filesystem::path partial = detail::partial_name(folder);
  std::error_code error;
  remove_all(partial, error);
  if (create_directories(partial, error); error)
    throw UsageError("cannot create '{}': {}", destination.string(), error.message());
  const auto clean_up = c10::make_scope_exit([&] { remove_all(partial, error); });

  write_weights(model, dtype == "float32" ? at::kFloat : dtype == "float16" ? at::kHalf : at::kBFloat16, partial);
  nlohmann::json settings = model.settings;
  settings["dtype"] = settings["torch_dtype"] = dtype;
  detail::replace_file(partial / "config.json", settings.dump(2) + "\n");
  for (const auto& [name, text] : model.tokenizer)
    detail::replace_file(partial / std::filesystem::path(name).filename(), text);
  detail::rename_durably(partial, folder);
  fmt::print(
      "Exported {} to {}, in {}{}.\n", model.folder.string(), destination.string(), dtype,
      model.tokenizer.empty() ? ", without a tokenizer: it was trained on tokens, and data.tokenizer was not set" : "");
}

}  // namespace braid::train
