#pragma once

#include "download/answers.h"
#include "download/environment.h"

#include <curl/curl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace braid::download {

/// The scheme, host and port of `url`. Empty unless it is a valid http or https URL.
std::string origin_of(const std::string& url);

/// The URL that `reference`, which may be relative, leads to from `base`. Empty if it is not valid.
std::string resolve_url(const std::string& base, const std::string& reference);

/// `text` with every character but letters, digits and `-._~` percent-encoded.
std::string url_encoded(std::string_view text);

/// Makes HTTP requests, one attempt each. It follows redirects itself, so that the token goes to the hub's origin
/// alone.
///
/// A request throws a TransientError if the connection fails, if the server is silent for `timeout`, or if it answers
/// 408, 429 or 5xx. Any other status is the caller's to judge. No error quotes a server or a whole URL.
class HttpClient {
 public:
  /// Takes the next bytes of a successful response's body.
  using Sink = std::function<void(const Response& response, std::string_view bytes)>;

  /// Throws a UsageError if the certificates that the environment names cannot be read.
  HttpClient(std::string hub_origin, std::string token);

  /// Asks for the bytes from `offset` on. The response says whether the server has heeded that.
  Response get(const std::string& url, int64_t offset, Seconds timeout, const Sink& sink);
  /// Follows redirects until `is_enough` says that one has all that the caller needs.
  Response head(const std::string& url, Seconds timeout, const std::function<bool(const Response&)>& is_enough);

 private:
  /// One request, which is a HEAD if there is no `sink`.
  Response send(const std::string& url, int64_t offset, Seconds timeout, const Sink& sink);
  void choose_certificates();

  std::string hub_origin_;
  std::string token_;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace braid::download
