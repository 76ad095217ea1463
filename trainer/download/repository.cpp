#include "download/repository.h"

#include "download/retry.h"
#include "tokenizer/files.h"

#include <algorithm>
#include <ranges>

namespace braid::download {
namespace {

/// The URL of the next page of a list. Empty on the last page.
std::string next_page(const Response& response) {
  const std::optional<std::string> link = next_page_of(response);
  const std::string url = link ? resolve_url(response.url, *link) : "";
  return origin_of(url).empty() ? "" : url;
}

bool is_absent_file(const Response& response) {
  const std::string code = response.header("x-error-code");
  return response.status == 404 && (code.empty() || code == "EntryNotFound");
}

}  // namespace

Repository::Repository(std::string name, const std::string& revision, Patience patience)
    : name_(std::move(name)), revision_(revision), patience_(patience) {
  if (origin_.empty()) throw UsageError("HF_ENDPOINT must be a URL that begins with https:// or http://");
  commit_ = find_commit();
  if (!is_plain_name(commit_) || (is_commit_hash(revision) && commit_ != revision))
    throw UsageError("{} gives no valid commit for the revision {} of '{}'; check HF_ENDPOINT", origin_, revision,
                     name_);
}

Response Repository::with_retries(const std::function<Response()>& attempt) {
  const bool is_brief = patience_ == Patience::Brief && !has_answered_;
  for (Retries retries(is_brief ? 0 : 5), connections(1);;) {
    try {
      Response response = attempt();
      has_answered_ = true;
      return response;
    } catch (const TransientError& failure) {
      // A machine without a network should not wait long to be told so.
      if ((failure.connected || has_answered_ || is_brief ? retries : connections).wait_after(failure)) continue;
      throw Unavailable("{}; if the name is a model's, check the network and HF_ENDPOINT, and try again",
                        failure.what());
    }
  }
}

Repository::Page Repository::get_json(const std::string& url) {
  constexpr size_t kLargest = 64 << 20;
  constexpr Seconds kBriefTimeout{2};
  const Seconds timeout = patience_ == Patience::Brief && !has_answered_ ? kBriefTimeout : metadata_timeout();
  std::string body;
  Response response = with_retries([&] {
    body.clear();
    return client_.get(url, 0, timeout, [&](const Response& /*response*/, std::string_view bytes) {
      if (body.append(bytes).size() > kLargest) throw UsageError("{} sends a list of files without an end", origin_);
    });
  });
  return {std::move(response), nlohmann::json::parse(body, nullptr, /*allow_exceptions=*/false)};
}

Response Repository::head(const std::string& revision, const std::string& path) {
  // A redirect to a CDN describes the file, and the CDN's own ETag is not the hub's hash.
  const auto describes_file = [&](const Response& redirect) {
    return redirect.headers.contains("x-linked-etag") ||
           (redirect.headers.contains("x-repo-commit") && redirect.headers.contains("etag") &&
            origin_of(resolve_url(redirect.url, redirect.header("location"))) != origin_of(redirect.url));
  };
  Response response =
      with_retries([&] { return client_.head(file_url(revision, path), metadata_timeout(), describes_file); });
  if (response.status >= 400 && !is_absent_file(response)) explain_refusal(response);
  return response;
}

std::string Repository::file_url(const std::string& revision, const std::string& path) const {
  std::string url = fmt::format("{}/{}/resolve/{}", endpoint_, name_, url_encoded(revision));
  for (const auto& part : std::filesystem::path(path)) url += "/" + url_encoded(part.native());
  return url;
}

std::string Repository::api_url(const char* kind, const std::string& revision) const {
  return fmt::format("{}/api/models/{}/{}/{}", endpoint_, name_, kind, url_encoded(revision));
}

std::string Repository::find_commit() {
  const Page info = get_json(api_url("revision", revision_));
  for (const RemoteFile& file : files_in_revision(info.body)) files_[file.path] = file;
  if (std::string commit = commit_in_revision(info.body); !commit.empty()) return commit;

  // A refusal may only mean that the server lacks the API, so a file has the last word.
  Response response = head(revision_, kConfigFile);
  if (is_absent_file(response) && !response.headers.contains("x-repo-commit"))
    response = head(revision_, kTokenizerFile);
  if (response.headers.contains("x-repo-commit")) return response.header("x-repo-commit");
  if (is_absent_file(response))
    explain_refusal(info.response.headers.contains("x-error-code") ? info.response : response);
  return is_commit_hash(revision_) ? revision_ : "";
}

bool Repository::read_tree() {
  constexpr int kMostPages = 1000;
  std::string url = api_url("tree", commit_) + "?recursive=true";
  for (int pages = 0; !url.empty(); ++pages) {
    const Page page = get_json(url);
    if (pages == 0 && !page.body.is_array()) return false;
    if (pages == kMostPages || !page.body.is_array())
      throw UsageError("{} gives only a part of the list of the files of '{}'; try again", origin_, name_);
    for (const RemoteFile& file : files_in_tree(page.body)) files_[file.path] = file;
    url = next_page(page.response);
  }
  return true;
}

bool Repository::probe(const std::string& path) {
  const Response response = head(commit_, path);
  if (is_absent_file(response)) return false;
  std::optional<RemoteFile> file = file_in_headers(response, commit_, path);
  if (!file) throw UsageError("{} gives no valid ETag for {} of '{}'; check HF_ENDPOINT", origin_, path, name_);
  if (!file->size) file->size = files_[path].size;
  files_[path] = std::move(*file);
  return true;
}

FileNames Repository::list_files(Need need) {
  if (!read_tree() && files_.empty()) {
    FileNames usual = {kConfigFile, kAdapterFile};
    for (const std::string& file : optional_files(need)) usual.insert(file);
    if (need != Need::Config) usual.insert({"vocab.json", "merges.txt", "tokenizer.model", "chat_template.json"});
    if (need == Need::Weights) usual.insert({kSingleWeightsFile, kIndexFile, "pytorch_model.bin"});
    for (const std::string& path : usual) probe(path);
  }
  const auto paths = std::views::keys(files_);
  return {paths.begin(), paths.end()};
}

RemoteFile Repository::describe(const std::string& path) {
  const auto known = files_.find(path);
  if ((known == files_.end() || known->second.etag.empty()) && !probe(path))
    throw UsageError("'{}' on {} lacks its file {}; choose another model or revision", name_, origin_, path);
  return files_.at(path);
}

bool Repository::read(const std::string& path, int64_t offset, const HttpClient::Sink& sink) {
  const Response response = client_.get(file_url(commit_, path), offset, download_timeout(), sink);
  if (response.succeeded() || (response.status == 416 && offset > 0)) return response.succeeded();
  // The next attempt begins at the hub again, which signs the CDN's address anew.
  if (const std::string origin = origin_of(response.url); origin != origin_ && response.header("x-error-code").empty())
    throw TransientError(fmt::format("{} answered {}", origin, response.status));
  if (is_absent_file(response))
    throw UsageError("{} lists the file {} of '{}', but does not serve it; try again later", origin_, path, name_);
  explain_refusal(response);
}

void Repository::explain_refusal(const Response& response) const {
  const std::string code = response.header("x-error-code");
  const std::string page = fmt::format("{}/{}", origin_, name_);
  const std::string access =
      fmt::format("set HF_TOKEN to a token of an account with access, or run `hf auth login` ({}{})",
                  token_.secret.empty() ? "" : "braid sent ", token_.source);
  if (code == "RevisionNotFound")
    throw UsageError("'{}' has no revision '{}'; {} shows its branches and tags", name_, revision_, page);
  if (code == "GatedRepo") throw UsageError("'{}' is gated: ask for access at {}, and then {}", name_, page, access);
  if (response.status == 407) throw Unavailable("the proxy wants a valid user and password in its URL");
  if (response.status == 401 && response.header("x-error-message").starts_with("Invalid credentials"))
    throw UsageError("{} rejects {}; replace it with a valid one, or remove it", origin_, token_.source);
  if (code == "RepoNotFound" || response.status == 401 || response.status == 404) {
    throw Unavailable("{} has no such model{}. Check the spelling; if the model is private or gated, {}", origin_,
                      code.empty() && revision_ != "main" ? " or revision" : "", access);
  }
  if (response.status == 403)
    throw Unavailable("{} denies access (403). If the model is private or gated, see {}, and {}", origin_, page,
                      access);
  throw Unavailable("{} answered {}; check HF_ENDPOINT", origin_of(response.url), response.status);
}

}  // namespace braid::download
