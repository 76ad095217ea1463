#include "checkpoint/manifest.h"

#include <braid/checkpoint/checkpoint.h>

#include "checkpoint/safetensors.h"
#include "support/files.h"
#include "support/json.h"

#include <algorithm>

namespace braid::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::File, bytes, header_checksum)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest::Box, file, offsets, sizes, checksums)

namespace {

constexpr const char* kFormat = "braid-checkpoint";
constexpr int kVersion = 1;

/// A number that is not whole, or too large to be, has no defined conversion to a size.
bool has_float(const nlohmann::json& json) {
  return json.is_structured() ? std::ranges::any_of(json, has_float) : json.is_number_float();
}

nlohmann::json tensor_to_json(const Manifest::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  return {{"dtype", safetensors_dtype_name(tensor.dtype)}, {"shape", tensor.shape}, {"boxes", tensor.boxes}};
}

Manifest::Tensor tensor_from_json(const nlohmann::json& json) {
  if (json.is_null()) return {};
  return {safetensors_dtype(json.at("dtype")), json.at("shape"), json.at("boxes")};
}

}  // namespace

// The text is that of `json::dump`, with sorted keys. It is made tensor by tensor, since a large job's manifest as one
// JSON value would take many times the memory of its text.
std::string Manifest::to_json() const {
  std::string entries;
  for (const auto& [name, tensor] : tensors) {
    entries +=
        fmt::format("{}{}:{}", entries.empty() ? "" : ",", nlohmann::json(name).dump(), tensor_to_json(tensor).dump());
  }
  const std::string head =
      annotations.empty() ? "{" : fmt::format(R"({{"annotations":{},)", nlohmann::json(annotations).dump());
  const std::string tail = fmt::format(R"("files":{},"format":"{}","tensors":{{{}}},"version":{}}})",
                                       nlohmann::json(files).dump(), kFormat, entries, kVersion);
  return fmt::format(R"({}"checksum":"{}",{})", head, checksum(head + tail), tail);
}

Manifest Manifest::read(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / kManifestFile;
  if (std::error_code absent; !exists(file, absent)) throw DamagedCheckpoint("'{}' is missing", file.string());
  // A manifest has about 130 bytes for each box, and 16,384 ranks may hold thousands of boxes each.
  constexpr size_t kMostMib = 16 << 10;
  return from_json(read_file(file, kMostMib), file);
}

Manifest Manifest::from_json(std::string_view text, const std::filesystem::path& file) {
  nlohmann::json json;
  try {
    json = parse_json_object(text, file);
  } catch (const UsageError& error) {
    throw DamagedCheckpoint("{}", error.what());
  }
  const nlohmann::json claimed = json["checksum"];
  json.erase("checksum");
  if (claimed != checksum(json.dump())) throw DamagedCheckpoint("'{}' does not match its checksum", file.string());
  if (json["format"] != kFormat || json["version"] != kVersion) {
    throw UsageError("'{}' is of version {} of the format, and this braid reads version {}; use a newer braid",
                     file.string(), json["version"].dump(), kVersion);
  }
  try {
    if (has_float(json)) throw Error("it has a number that is not a whole one of 64 bits");
    Manifest manifest{.files = json.at("files"), .annotations = json.value("annotations", nlohmann::json::object())};
    for (const auto& item : json.at("tensors").items()) manifest.tensors[item.key()] = tensor_from_json(item.value());
    return manifest;
  } catch (const std::exception& error) {
    throw DamagedCheckpoint("'{}' is not a manifest: {}", file.string(), error.what());
  }
}

}  // namespace braid::detail
