#include "download/http.h"

#include <braid/version.h>

#include "download/retry.h"
#include "support/choices.h"
#include "support/files.h"
#include "support/place.h"

#include <algorithm>
#include <exception>

namespace braid::download {
namespace {

using CurlUrl = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;
using CurlText = std::unique_ptr<char, decltype(&curl_free)>;
using CurlList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

/// One part of the URL that the last of `references` leads to, each being relative to the one before it.
std::string url_part(std::initializer_list<std::string> references, CURLUPart part, unsigned flags = 0) {
  const CurlUrl url(curl_url(), curl_url_cleanup);
  for (const std::string& reference : references) {
    if (curl_url_set(url.get(), CURLUPART_URL, reference.c_str(), 0) != CURLUE_OK) return "";
  }
  char* text = nullptr;
  return curl_url_get(url.get(), part, &text, flags) == CURLUE_OK ? CurlText(text, curl_free).get() : "";
}

/// The state of one request, which libcurl's callbacks fill.
struct Exchange {
  using Clock = std::chrono::steady_clock;

  static size_t on_header(char* data, size_t /*one*/, size_t size, Exchange* self) {
    self->last_heard = Clock::now();
    self->response.add_header({data, size});
    return size;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, Exchange* self) {
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &self->response.status);
    try {
      if (self->response.succeeded()) self->sink(self->response, {data, size});
    } catch (...) {
      self->sink_error = std::current_exception();
      return 0;
    }
    self->last_heard = Clock::now();
    return size;
  }

  static int on_tick(Exchange* self, curl_off_t /*down_total*/, curl_off_t /*down*/, curl_off_t /*up_total*/,
                     curl_off_t /*up*/) {
    return Clock::now() - self->last_heard > self->timeout ? 1 : 0;
  }

  CURL* curl;
  const HttpClient::Sink& sink;
  Seconds timeout;
  Response response;
  Clock::time_point last_heard = Clock::now();
  std::exception_ptr sink_error;
};

/// libcurl's own detailed message is left out, because it may quote a proxy's password.
[[noreturn]] void throw_failure(CURLcode code, const std::string& origin, Seconds timeout, bool connected) {
  const std::string scheme = origin.substr(0, origin.find(':'));
  const bool has_proxy =
      std::ranges::any_of(std::array{"all_proxy", "ALL_PROXY", scheme == "http" ? "http_proxy" : "https_proxy",
                                     scheme == "http" ? "HTTP_PROXY" : "HTTPS_PROXY"},
                          [](const char* name) { return !detail::variable(name).empty(); });
  const std::string place = origin + (has_proxy ? " or the proxy" : "");
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    throw UsageError("the certificate of {} cannot be verified; set SSL_CERT_FILE to a file with that of its authority",
                     place);
  }
  throw TransientError(code == CURLE_ABORTED_BY_CALLBACK
                           ? fmt::format("{} sent nothing for {:g} s", place, timeout.count())
                           : fmt::format("the connection to {} failed ({})", place, curl_easy_strerror(code)),
                       connected);
}

void check_not_busy(const Response& response) {
  const auto status = response.status;
  if (status != 408 && status != 429 && (status < 500 || status == 501)) return;
  throw TransientError(
      fmt::format("{} answered {}{}", origin_of(response.url), status, status == 429 ? " (too many requests)" : ""),
      /*connected=*/true, response.number("retry-after"));
}

/// Calls `send` with `url` and then with each URL that a response redirects to, until `is_enough` accepts one.
Response follow(std::string url, const std::function<Response(const std::string&)>& send,
                const std::function<bool(const Response&)>& is_enough) {
  constexpr int kMostRedirects = 20;
  const std::string first = origin_of(url);
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    Response response = send(url);
    if (response.status / 100 != 3 || response.header("location").empty() || is_enough(response)) return response;
    url = resolve_url(url, response.header("location"));
    if (origin_of(url).empty())
      throw UsageError("{} redirects to an address that is neither http nor https", origin_of(response.url));
  }
  throw UsageError("{} redirects more than {} times in a row", first, kMostRedirects);
}

}  // namespace

std::string origin_of(const std::string& url) {
  const std::string scheme = url_part({url}, CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  const std::string port = url_part({url}, CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return fmt::format("{}://{}{}{}", scheme, detail::lowercase(url_part({url}, CURLUPART_HOST)), port.empty() ? "" : ":",
                     port);
}

std::string resolve_url(const std::string& base, const std::string& reference) {
  return url_part({base, reference}, CURLUPART_URL);
}

std::string url_encoded(std::string_view text) {
  return CurlText(curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free).get();
}

HttpClient::HttpClient(std::string hub_origin, std::string token)
    : hub_origin_(std::move(hub_origin)), token_(std::move(token)) {
  if (!curl_) throw Error("libcurl failed to start");
  curl_easy_setopt(curl_.get(), CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl_.get(), CURLOPT_USERAGENT, fmt::format("braid/{}", kVersion).c_str());
  curl_easy_setopt(curl_.get(), CURLOPT_ACCEPT_ENCODING, "identity");
  curl_easy_setopt(curl_.get(), CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl_.get(), CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl_.get(), CURLOPT_HEADERFUNCTION, Exchange::on_header);
  curl_easy_setopt(curl_.get(), CURLOPT_WRITEFUNCTION, Exchange::on_body);
  curl_easy_setopt(curl_.get(), CURLOPT_XFERINFOFUNCTION, Exchange::on_tick);
  choose_certificates();
}

// libcurl reads none of these variables, and its own default may be a path on the machine that it was built on.
void HttpClient::choose_certificates() {
  std::string certificates;
  for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    if (detail::variable(name).empty()) continue;
    try {
      certificates += detail::read_file(detail::variable(name)) + "\n";
    } catch (const UsageError& error) {
      throw UsageError("{}: {}", name, error.what());
    }
  }
  for (const char* store : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                            "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (std::error_code absent; certificates.empty() && std::filesystem::exists(store, absent))
      certificates = detail::read_file(store);
  }
  curl_blob blob{certificates.data(), certificates.size(), CURL_BLOB_COPY};
  for (const CURLoption option : {CURLOPT_CAINFO_BLOB, CURLOPT_PROXY_CAINFO_BLOB}) {
    if (!certificates.empty()) curl_easy_setopt(curl_.get(), option, &blob);
  }
  const std::string folder = detail::variable("SSL_CERT_DIR");
  for (const CURLoption option : {CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH}) {
    if (!folder.empty()) curl_easy_setopt(curl_.get(), option, folder.c_str());
  }
}

Response HttpClient::get(const std::string& url, int64_t offset, Seconds timeout, const Sink& sink) {
  return follow(
      url, [&](const std::string& next) { return send(next, offset, timeout, sink); },
      [](const Response& /*redirect*/) { return false; });
}

Response HttpClient::head(const std::string& url, Seconds timeout,
                          const std::function<bool(const Response&)>& is_enough) {
  return follow(url, [&](const std::string& next) { return send(next, 0, timeout, nullptr); }, is_enough);
}

Response HttpClient::send(const std::string& url, int64_t offset, Seconds timeout, const Sink& sink) {
  const std::string origin = origin_of(url);
  CurlList headers(nullptr, curl_slist_free_all);
  const auto add = [&](const std::string& line) { headers.reset(curl_slist_append(headers.release(), line.c_str())); };
  if (origin == hub_origin_ && !token_.empty()) add("Authorization: Bearer " + token_);
  if (offset > 0) add(fmt::format("Range: bytes={}-", offset));

  // Of the variables for proxies, libcurl ignores this one alone, which Python's clients read.
  const std::string proxy =
      origin.starts_with("http:") && detail::variable("http_proxy").empty() ? detail::variable("HTTP_PROXY") : "";
  CURL* curl = curl_.get();
  Exchange exchange{.curl = curl, .sink = sink, .timeout = timeout, .response = {.url = url}};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROXY, proxy.empty() ? nullptr : proxy.c_str());
  curl_easy_setopt(curl, sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  for (const CURLoption option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA})
    curl_easy_setopt(curl, option, &exchange);
  const CURLcode code = curl_easy_perform(curl);
  if (exchange.sink_error) std::rethrow_exception(exchange.sink_error);
  long request_bytes = 0;
  curl_easy_getinfo(curl, CURLINFO_REQUEST_SIZE, &request_bytes);
  if (code != CURLE_OK) throw_failure(code, origin, timeout, /*connected=*/request_bytes > 0);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &exchange.response.status);
  check_not_busy(exchange.response);
  return std::move(exchange.response);
}

}  // namespace braid::download
