// Safetensors files, their index, and a checkpoint's manifest.

#include <braid/checkpoint/checkpoint.h>
#include <braid/checkpoint/safetensors.h>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "hub/adapters.h"
#include "support/files.h"
#include "support/json.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

#include <bit>

namespace braid::fuzz {
namespace {

// With its checksum mended, as whoever meant harm would have it.
std::string mended_manifest(std::string_view text) {
  nlohmann::json manifest = detail::parse_json_object(text, detail::kManifestFile);
  manifest.erase("checksum");
  manifest["checksum"] = detail::checksum(manifest.dump());
  return manifest.dump();
}

/// A safetensors file, from its header as a line and then its data. The header can so change its length.
std::string with_header_length(std::string bytes) {
  const size_t end = std::min(bytes.find('\n'), bytes.size());
  const auto length = std::bit_cast<std::array<char, sizeof(uint64_t)>>(uint64_t{end});
  return bytes.erase(end, 1).insert(0, length.data(), length.size());
}

std::string with_header_line(const NamedTensors& tensors, const detail::SafetensorsMetadata& metadata = {}) {
  std::string bytes = detail::safetensors_header(tensors, metadata).substr(sizeof(uint64_t)) + '\n';
  for (const auto& [name, data] : detail::in_file_order(tensors)) bytes += data;
  return bytes;
}

Parts checkpoint_parts() {
  State state;
  state.add("a", at::ones({2, 3})).add("b", at::ones({4}, at::kLong));
  train::annotate_with_adapters(state, {.keys = {4, 8, 0.5, {"q_proj"}}, .base = {.checksum = "0", .folder = "a"}});
  const std::filesystem::path folder = write_parts({}) / "saved";
  save_checkpoint(state, folder);
  Parts parts;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    parts[entry.path().filename()] = detail::read_file(entry.path());
  return parts;
}

}  // namespace

void parse_weights(std::string_view input) {
  Parts parts = split_parts(input);
  for (auto& [name, bytes] : parts) {
    if (name == detail::kManifestFile) bytes = mended_manifest(bytes);
    if (name.ends_with(".safetensors") && bytes.starts_with('{')) bytes = with_header_length(bytes);
  }
  const std::filesystem::path& folder = write_parts(parts);
  TensorStore store(folder);
  for (const auto& [name, described] : store.tensors()) {
    const at::Tensor tensor = store.whole(name);
    if (tensor.defined()) detail::checksum({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  if (parts.contains(detail::kManifestFile)) train::read_saved_adapters(folder, read_annotations(folder));
}

Seeds weights_seeds() {
  const auto shard_at = [](int row) {
    return with_header_line({{"a", at::ones({1, 2})}},
                            {{"DCP_SHARDING_INFO", fmt::format(R"({{"a": {{"saved_offsets": [{}, 0]}}}})", row)}});
  };
  return {
      join_parts({{"model.safetensors", with_header_line({{"a", at::ones({2, 3})}, {"b", at::ones({0, 2}, at::kHalf)}},
                                                         {{"format", "pt"}})}}),
      join_parts({{"model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})"},
                  {"1.safetensors", with_header_line({{"a", at::ones({3}, at::kBool)}})},
                  {"2.safetensors", with_header_line({{"b", at::ones({}, at::kBFloat16)}})}}),
      join_parts({{"shard-1.safetensors", shard_at(0)}, {"shard-2.safetensors", shard_at(1)}}),
      join_parts(checkpoint_parts())};
}

}  // namespace braid::fuzz
