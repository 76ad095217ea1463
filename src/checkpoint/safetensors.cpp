#include "checkpoint/safetensors.h"

#include <braid/checkpoint/safetensors.h>
#include <braid/error.h>

#include "support/files.h"
#include "support/json.h"
#include "support/mapped_file.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>

namespace braid::detail {
namespace {

using Mapping = std::shared_ptr<const MappedFile>;

constexpr std::pair<std::string_view, at::ScalarType> kDtypes[] = {
    {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf},         {"BF16", at::kBFloat16},
    {"I64", at::kLong},   {"I32", at::kInt},   {"I16", at::kShort},        {"I8", at::kChar},
    {"U8", at::kByte},    {"BOOL", at::kBool}, {"C64", at::kComplexFloat}, {"F8_E4M3", at::kFloat8_e4m3fn}};

std::vector<int64_t> natural_numbers(const nlohmann::json& list) {
  const auto natural = [](const auto& item) { return item.is_number_unsigned() && item.template get<int64_t>() >= 0; };
  if (!list.is_array() || !std::ranges::all_of(list, natural)) {
    throw UsageError("its shape and offsets must be lists of whole numbers");
  }
  return list.get<std::vector<int64_t>>();
}

/// The tensor that the header's `entry` places in `data`, which is the part of `mapping` after the header.
at::Tensor view_entry(const nlohmann::json& entry, std::string_view data, const Mapping& mapping) {
  const at::ScalarType dtype = safetensors_dtype(entry.at("dtype").get<std::string>());
  const std::vector<int64_t> shape = natural_numbers(entry.at("shape"));
  const std::vector<int64_t> offsets = natural_numbers(entry.at("data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > std::ssize(data)) {
    throw UsageError("its offsets {} do not lie in the {} bytes of data; is the file cut short?", offsets, data.size());
  }
  const std::string_view bytes = data.substr(offsets[0], offsets[1] - offsets[0]);

  // Empty dimensions count as 1 in `extent`, so that the strides of an empty tensor cannot overflow either.
  auto extent = static_cast<int64_t>(at::elementSize(dtype));
  bool overflow = false;
  for (const int64_t size : shape) overflow |= c10::mul_overflows(extent, std::max<int64_t>(size, 1), &extent);
  if (overflow || std::ssize(bytes) != (std::ranges::count(shape, 0) > 0 ? 0 : extent)) {
    throw UsageError("its shape {} does not fit its {} bytes", shape, bytes.size());
  }

  // The format does not promise alignment, though its usual writers give it.
  if (std::bit_cast<uintptr_t>(bytes.data()) % at::elementSize(dtype) != 0) {
    at::Tensor copy = at::empty(shape, dtype);
    std::ranges::copy(bytes, static_cast<char*>(copy.data_ptr()));
    return copy;
  }
  return at::from_blob(const_cast<char*>(bytes.data()), shape, [mapping](void*) {}, at::TensorOptions(dtype));
}

/// As in the reference implementation, each byte of the data must belong to exactly one tensor.
void check_tensors_fill_data(const nlohmann::json& header, int64_t data_bytes, const std::filesystem::path& file) {
  std::vector<std::pair<std::vector<int64_t>, std::string>> spans;
  for (const auto& item : header.items()) spans.emplace_back(natural_numbers(item.value()["data_offsets"]), item.key());
  std::ranges::sort(spans);
  int64_t end = 0;
  std::string_view last;
  for (const auto& [offsets, name] : spans) {
    if (offsets[0] < end)
      throw UsageError("tensors '{}' and '{}' overlap in '{}', which is damaged", last, name, file.string());
    if (offsets[0] > end) break;
    end = offsets[1];
    last = name;
  }
  if (end != data_bytes)
    throw UsageError("byte {} of the data in '{}' belongs to no tensor, so the file is damaged", end, file.string());
}

}  // namespace

at::ScalarType safetensors_dtype(const std::string& name) {
  for (const auto& [known, dtype] : kDtypes) {
    if (known == name) return dtype;
  }
  throw UsageError("its dtype {} is not supported", name);
}

std::string safetensors_dtype_name(at::ScalarType dtype) {
  for (const auto& [name, known] : kDtypes) {
    if (known == dtype) return std::string(name);
  }
  throw UsageError("safetensors cannot hold a tensor of dtype {}; convert it", c10::toString(dtype));
}

Safetensors read_safetensors(const std::filesystem::path& file) {
  constexpr uint64_t kLongestHeader = 100'000'000;
  const auto mapping = std::make_shared<const MappedFile>(file);
  const std::string_view bytes = mapping->bytes();

  uint64_t length = kLongestHeader;
  if (bytes.size() >= sizeof(length)) std::memcpy(&length, bytes.data(), sizeof(length));
  if (length >= kLongestHeader || length > bytes.size() - sizeof(length)) {
    throw UsageError("'{}' is not a safetensors file, or is cut short{}", file.string(),
                     bytes.starts_with("version ") ? "; it is a Git LFS pointer, so run `git lfs pull`" : "");
  }
  nlohmann::json header = parse_json_object(bytes.substr(sizeof(length), length), file);
  Safetensors contents{.header = std::string(bytes.substr(0, sizeof(length) + length)), .size = std::ssize(bytes)};
  for (const auto& item : header["__metadata__"].items()) {
    if (item.value().is_string()) contents.metadata[item.key()] = item.value();
  }
  header.erase("__metadata__");

  for (const auto& item : header.items()) {
    try {
      contents.tensors[item.key()] = view_entry(item.value(), bytes.substr(sizeof(length) + length), mapping);
    } catch (const std::exception& error) {
      throw UsageError("cannot read tensor '{}' in '{}': {}", item.key(), file.string(), error.what());
    }
  }
  check_tensors_fill_data(header, contents.size - std::ssize(contents.header), file);
  return contents;
}

std::vector<std::filesystem::path> indexed_safetensors(const std::filesystem::path& index) {
  nlohmann::json places = parse_json_object(read_text(index), index)["weight_map"];
  if (!places.is_object()) throw UsageError("'{}' has no weight_map", index.string());

  std::set<std::filesystem::path> files;
  for (const auto& place : places) {
    if (!place.is_string() || place.get<std::string>().find('/') != std::string::npos) {
      throw UsageError("'{}' names {}, which is not a file in its folder", index.string(), place.dump());
    }
    files.insert(index.parent_path() / place.get<std::string>());
  }
  return {files.begin(), files.end()};
}

// The widest elements come first, so that every tensor is aligned.
std::vector<std::pair<std::string, std::string_view>> in_file_order(const NamedTensors& tensors) {
  std::vector<std::pair<std::string, std::string_view>> ordered;
  for (const auto& [name, tensor] : tensors) {
    ordered.emplace_back(name, std::string_view(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()));
  }
  std::ranges::stable_sort(ordered, std::greater(),
                           [&](const auto& item) { return tensors.at(item.first).element_size(); });
  return ordered;
}

std::string safetensors_header(const NamedTensors& tensors, const SafetensorsMetadata& metadata) {
  nlohmann::json json = {{"__metadata__", metadata}};
  size_t offset = 0;
  for (const auto& [name, bytes] : in_file_order(tensors)) {
    const at::Tensor& tensor = tensors.at(name);
    json[name] = {{"dtype", safetensors_dtype_name(tensor.scalar_type())},
                  {"shape", tensor.sizes().vec()},
                  {"data_offsets", {offset, offset + bytes.size()}}};
    offset += bytes.size();
  }
  std::string text = json.dump();
  text.append(-text.size() % sizeof(uint64_t), ' ');
  const auto length = std::bit_cast<std::array<char, sizeof(uint64_t)>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

}  // namespace braid::detail

void braid::write_safetensors(const std::filesystem::path& file, const NamedTensors& tensors,
                              const detail::SafetensorsMetadata& metadata) {
  NamedTensors dense;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided)
      throw UsageError("cannot write '{}' to '{}': safetensors holds only defined, dense tensors", name, file.string());
    if (name == "__metadata__") throw UsageError("safetensors reserves the name '{}'; rename the tensor", name);
    dense[name] = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  }
  const std::string header = detail::safetensors_header(dense, metadata);
  detail::DurableFile output(file);
  output.append(header);
  for (const auto& [name, bytes] : detail::in_file_order(dense)) output.append(bytes);
  output.finish();
}
