#include "download/answers.h"

#include "download/cache.h"
#include "support/checksum.h"
#include "support/choices.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace braid::download {
namespace {

using Json = nlohmann::json;

const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  return object.contains(key) ? object[key] : kNull;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

/// The hub hides the hashes of a gated model's files, and a mirror may leave them out.
RemoteFile file_in_tree(const Json& entry) {
  const bool is_large = member(entry, "lfs").is_object();
  const Json& blob = is_large ? entry["lfs"] : entry;
  RemoteFile file{.path = text_of(member(entry, "path"))};
  if (const std::string hash = text_of(member(blob, "oid")); is_hexadecimal(hash, is_large ? 64 : 40)) file.etag = hash;
  if (const Json& size = member(blob, "size"); size.is_number_unsigned() && size.get<int64_t>() >= 0) file.size = size;
  return file;
}

std::string etag_of(const Response& response) {
  std::string etag = response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

void Response::add_header(std::string_view line) {
  const size_t colon = line.find(':');
  const size_t value = line.find_first_not_of(" \t\r\n", colon + 1);
  if (line.starts_with("HTTP/")) {
    headers.clear();  // Those of a proxy, or of an interim response.
  } else if (colon != std::string::npos && value != std::string::npos) {
    headers[detail::lowercase(line.substr(0, colon))] =
        line.substr(value, line.find_last_not_of(" \t\r\n") + 1 - value);
  }
}

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<int64_t> Response::number(const std::string& name, std::string_view prefix) const {
  const std::string text = header(name);
  int64_t value = -1;
  if (text.starts_with(prefix)) std::from_chars(text.data() + prefix.size(), text.data() + text.size(), value);
  return value >= 0 ? std::optional(value) : std::nullopt;
}

bool RemoteFile::has_hash() const { return is_hexadecimal(etag, 64) || is_hexadecimal(etag, 40); }

std::string commit_in_revision(const Json& revision) { return text_of(member(revision, "sha")); }

std::vector<RemoteFile> files_in_revision(const Json& revision) {
  std::vector<RemoteFile> files;
  for (const Json& sibling : member(revision, "siblings")) {
    const std::string path = text_of(member(sibling, "rfilename"));
    if (is_inner_path(path)) files.push_back({.path = path});
  }
  return files;
}

std::vector<RemoteFile> files_in_tree(const Json& page) {
  std::vector<RemoteFile> files;
  for (const Json& entry : page) {
    RemoteFile file = file_in_tree(entry);
    if (text_of(member(entry, "type")) != "directory" && is_inner_path(file.path)) files.push_back(std::move(file));
  }
  return files;
}

std::optional<std::string> next_page_of(const Response& response) {
  const std::string links = response.header("link");
  const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  const size_t open = links.rfind('<', relation);
  if (relation == std::string::npos || open == std::string::npos) return std::nullopt;
  return links.substr(open + 1, links.find('>', open) - open - 1);
}

std::optional<RemoteFile> file_in_headers(const Response& response, const std::string& commit,
                                          const std::string& path) {
  RemoteFile file{path, etag_of(response), response.number("x-linked-size")};
  if (!is_plain_name(file.etag)) return std::nullopt;
  // Another kind of ETag, such as a file's time and size, may be the same for two files, and so cannot name a blob.
  if (!file.has_hash()) file.etag = detail::checksum(fmt::format("{}/{}/{}", commit, path, file.etag));
  if (!file.size && response.succeeded() && !response.headers.contains("content-encoding"))
    file.size = response.number("content-length");
  return file;
}

}  // namespace braid::download
