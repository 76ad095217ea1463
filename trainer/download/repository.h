#pragma once

#include "download/download.h"
#include "download/http.h"

#include <nlohmann/json.hpp>

#include <map>
#include <string>

namespace braid::download {

/// One commit of a model on the hub. A mirror may serve only a part of the hub's API, so each fact has several sources:
///
///     the commit      api/models/NAME/revision/REVISION, or else the X-Repo-Commit header of a file
///     the files       api/models/NAME/tree/COMMIT, or else the revision's `siblings`, or else asking for usual names
///     a file's hash   the tree, or else the file's X-Linked-Etag or ETag header
///
/// Every path that it returns is an inner path, and every commit and ETag is a plain name.
class Repository {
 public:
  /// Asks the hub which commit `revision` is. Throws a UsageError that says what to do if the hub refuses.
  Repository(std::string name, const std::string& revision, Patience patience);

  const std::string& commit() const { return commit_; }
  /// The model's files. If the hub does not list them, these are only some that `need` may call for.
  FileNames list_files(Need need);
  /// The file with its ETag. Throws a UsageError if the model lacks it.
  RemoteFile describe(const std::string& path);
  /// Makes one attempt to read the file from `offset` on. Returns false if the server has no bytes there.
  bool read(const std::string& path, int64_t offset, const HttpClient::Sink& sink);

 private:
  struct Page {
    Response response;
    nlohmann::json body;  ///< Discarded if the server refuses, or lacks this part of the API.
  };

  Response with_retries(const std::function<Response()>& attempt);
  Page get_json(const std::string& url);
  Response head(const std::string& revision, const std::string& path);
  std::string file_url(const std::string& revision, const std::string& path) const;
  std::string api_url(const char* kind, const std::string& revision) const;

  std::string find_commit();
  bool read_tree();
  /// Asks for the file's headers, and notes them in `files_`. Returns false if there is no such file.
  bool probe(const std::string& path);
  [[noreturn]] void explain_refusal(const Response& response) const;

  std::string name_;
  std::string revision_;
  Patience patience_;
  std::string endpoint_ = endpoint();
  std::string origin_ = origin_of(endpoint_);
  Token token_ = access_token();
  HttpClient client_{origin_, token_.secret};
  bool has_answered_ = false;
  std::string commit_;
  std::map<std::string, RemoteFile> files_;
};

}  // namespace braid::download
