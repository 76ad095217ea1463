#pragma once

// What the hub's answers say. A server may send anything, so every path here is an inner path, and every ETag is a
// plain name.

#include <nlohmann/json.hpp>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::download {

struct Response {
  /// Takes the next line before the body, which may be a status line.
  void add_header(std::string_view line);

  /// The value of the header with that lower-case name. Empty if there is none.
  std::string header(const std::string& name) const;
  /// The whole number that the header's value has after `prefix`.
  std::optional<int64_t> number(const std::string& name, std::string_view prefix = "") const;
  bool succeeded() const { return status >= 200 && status < 300; }

  std::string url;  ///< It may hold a signature or a password, so a message shows only its `origin_of`.
  long status = 0;
  std::map<std::string, std::string> headers;
};

struct RemoteFile {
  std::string path;
  /// The name of its blob, which on the hub is its SHA-256 or its git blob SHA-1. Empty if that is not known yet.
  std::string etag;
  std::optional<int64_t> size;

  /// Whether `etag` is a hash that the file's bytes can be checked against.
  bool has_hash() const;
};

/// The `sha` in the description of a revision, unchecked. Empty if there is none.
std::string commit_in_revision(const nlohmann::json& revision);

/// The `siblings` in the description of a revision, which have neither ETags nor sizes.
std::vector<RemoteFile> files_in_revision(const nlohmann::json& revision);

/// The files on one page of a commit's tree.
std::vector<RemoteFile> files_in_tree(const nlohmann::json& page);

/// The URL, which may be relative, in a `Link: <URL>; rel="next"` header. Nothing on the last page.
std::optional<std::string> next_page_of(const Response& response);

/// What the headers of the file `path` of `commit` say about it. Nothing if they have no valid ETag.
std::optional<RemoteFile> file_in_headers(const Response& response, const std::string& commit, const std::string& path);

}  // namespace braid::download
