#include "data/trailer.h"

#include "support/checksum.h"
#include "support/json.h"

namespace braid::data {
namespace {

constexpr std::string_view kTrailerMagic = "\nbraid trailer 1\n";

std::string checksum_of_files(const TokenizerFiles& files) {
  detail::Checksum checksum;
  for (const auto& [name, text] : files) {
    checksum.add(name);
    checksum.add(text);
  }
  return files.empty() ? "" : checksum.text();
}

[[noreturn]] void refuse_trailer(const StampedFile& file) {
  throw UsageError("'{}' is cut short or damaged after its array, where its tokenizer is recorded; prepare it again",
                   file.path().string());
}

}  // namespace

std::string Trailer::format(const std::string& mask, const TokenizerFiles& tokenizer, int64_t records,
                            RecordKind kind) {
  nlohmann::json sizes = nlohmann::json::object();
  for (const auto& [name, text] : tokenizer) sizes[name] = text.size();
  const nlohmann::json facts = {{"mask", mask},
                                {"tokenizer", checksum_of_files(tokenizer)},
                                {"files", sizes},
                                {"records", records},
                                {"kind", kind}};
  std::string bytes = fmt::format("{}{}\n", kTrailerMagic, facts.dump());
  for (const auto& [name, text] : tokenizer) bytes += text;
  return bytes;
}

std::optional<Trailer> Trailer::read(const StampedFile& file, int64_t offset) {
  constexpr int64_t kLongestLine = 1 << 14;
  if (offset == file.size()) return std::nullopt;
  const std::string start = file.read(offset, kLongestLine);
  if (!start.starts_with(kTrailerMagic)) return std::nullopt;
  const size_t line_end = start.find('\n', kTrailerMagic.size());
  if (line_end == std::string::npos) refuse_trailer(file);

  Trailer trailer;
  trailer.texts_offset_ = offset + static_cast<int64_t>(line_end) + 1;
  int64_t left = file.size() - trailer.texts_offset_;
  try {
    const nlohmann::json facts =
        detail::parse_json_object(start.substr(kTrailerMagic.size(), line_end - kTrailerMagic.size()), file.path());
    facts.at("mask").get_to(trailer.mask_);
    facts.at("tokenizer").get_to(trailer.tokenizer_checksum_);
    for (const auto& entry : facts.at("files").items()) {
      const int64_t size = entry.value().is_number_unsigned() ? entry.value().get<int64_t>() : -1;
      // An export writes the files under these names.
      const bool leaves_folder = entry.key().starts_with('/') || entry.key().find("..") != std::string::npos;
      if (size < 0 || size > left || leaves_folder) refuse_trailer(file);
      trailer.sizes_.emplace_back(entry.key(), size);
      left -= size;
    }
    trailer.records_ = detail::whole_number(facts.value("records", nlohmann::json(0)));
    const int64_t kind = detail::whole_number(facts.value("kind", nlohmann::json(RecordKind::Text)));
    if (kind < 0 || kind > static_cast<int64_t>(RecordKind::Chat)) refuse_trailer(file);
    trailer.kind_ = static_cast<RecordKind>(kind);
  } catch (const nlohmann::json::exception&) {
    refuse_trailer(file);
  }
  if (left % 8 != 0 || left / 8 != trailer.records_) refuse_trailer(file);
  return trailer;
}

TokenizerFiles Trailer::tokenizer(const StampedFile& file) const {
  TokenizerFiles files;
  int64_t offset = texts_offset_;
  for (const auto& [name, size] : sizes_) {
    files[name] = file.read(offset, size);
    offset += size;
  }
  if (checksum_of_files(files) != tokenizer_checksum_ || !files.contains(kTokenizerFile)) refuse_trailer(file);
  return files;
}

std::optional<RecordIndex> Trailer::records(std::shared_ptr<const StampedFile> file) const {
  if (records_ == 0) return std::nullopt;
  const ArrayLayout ends{{8, true}, file->size() - (8 * records_), records_};
  return RecordIndex(std::move(file), ends, kind_);
}

}  // namespace braid::data
