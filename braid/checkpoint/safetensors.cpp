#include <braid/base/error.h>
#include <braid/base/files.h>
#include <braid/base/mapped_file.h>
#include <braid/checkpoint/json.h>
#include <braid/checkpoint/safetensors.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/safe_numerics.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>

namespace braid {
namespace {

using Mapping = std::shared_ptr<const detail::MappedFile>;

at::ScalarType safetensors_dtype(const std::string& name) {
  static const std::map<std::string, at::ScalarType> dtypes = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf}, {"BF16", at::kBFloat16}, {"I64", at::kLong},
      {"I32", at::kInt},    {"I16", at::kShort}, {"I8", at::kChar},  {"U8", at::kByte},       {"BOOL", at::kBool}};
  const auto found = dtypes.find(name);
  if (found == dtypes.end()) throw UsageError("its dtype {} is not supported", name);
  return found->second;
}

std::vector<int64_t> natural_numbers(const nlohmann::json& list) {
  const auto natural = [](const auto& item) { return item.is_number_unsigned() && item.template get<int64_t>() >= 0; };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), natural)) {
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

}  // namespace

NamedTensors read_safetensors(const std::filesystem::path& file) {
  constexpr uint64_t kLongestHeader = 100'000'000;
  const auto mapping = std::make_shared<const detail::MappedFile>(file);
  const std::string_view bytes = mapping->bytes();

  uint64_t length = kLongestHeader;
  if (bytes.size() >= sizeof(length)) std::memcpy(&length, bytes.data(), sizeof(length));
  if (length >= kLongestHeader || length > bytes.size() - sizeof(length)) {
    throw UsageError("'{}' is not a safetensors file, or is cut short{}", file.string(),
                     bytes.starts_with("version ") ? "; it is a Git LFS pointer, so run `git lfs pull`" : "");
  }
  nlohmann::json header = detail::parse_json_object(bytes.substr(sizeof(length), length), file);
  header.erase("__metadata__");

  NamedTensors tensors;
  for (const auto& item : header.items()) {
    try {
      tensors[item.key()] = view_entry(item.value(), bytes.substr(sizeof(length) + length), mapping);
    } catch (const std::exception& error) {
      throw UsageError("cannot read tensor '{}' in '{}': {}", item.key(), file.string(), error.what());
    }
  }
  return tensors;
}

NamedTensors read_safetensors_index(const std::filesystem::path& index) {
  nlohmann::json places = detail::parse_json_object(detail::read_text(index), index)["weight_map"];
  if (!places.is_object()) throw UsageError("'{}' has no weight_map", index.string());

  std::set<std::string> files;
  for (const auto& place : places) {
    if (!place.is_string() || place.get<std::string>().find('/') != std::string::npos) {
      throw UsageError("'{}' names {}, which is not a file in its folder", index.string(), place.dump());
    }
    files.insert(place.get<std::string>());
  }

  NamedTensors tensors;
  for (const std::string& file : files) {
    NamedTensors more = read_safetensors(index.parent_path() / file);
    tensors.merge(more);
    if (!more.empty())
      throw UsageError("tensor '{}' is in two of the files of '{}'", more.begin()->first, index.string());
  }
  for (const auto& place : places.items()) {
    if (tensors.contains(place.key())) continue;
    throw UsageError("'{}' lists tensor '{}', but {} lacks it", index.string(), place.key(), place.value().dump());
  }
  return tensors;
}

}  // namespace braid
