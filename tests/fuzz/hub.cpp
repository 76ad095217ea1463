// The hub's answers and the Hugging Face cache. An answer may name any address, so this target makes no request.

#include "download/answers.h"
#include "download/cache.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

#include <sstream>

namespace braid::fuzz {
namespace {

void expect_inside_cache(const download::RemoteFile& file) {
  if (!download::is_inner_path(file.path) || !(file.etag.empty() || download::is_plain_name(file.etag)) ||
      file.size.value_or(0) < 0) {
    throw std::logic_error("an answer leads out of the cache");
  }
}

void parse_answer(const std::string& headers, const std::string& text) {
  download::Response response{.status = 200};
  std::istringstream lines(headers);
  for (std::string line; std::getline(lines, line);) response.add_header(line);
  response.number("content-range", "bytes ");
  download::next_page_of(response);
  if (const auto file = download::file_in_headers(response, "commit", "a")) expect_inside_cache(*file);

  const auto body = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  download::commit_in_revision(body);
  std::ranges::for_each(download::files_in_revision(body), expect_inside_cache);
  std::ranges::for_each(download::files_in_tree(body), expect_inside_cache);
}

void parse_cache(const std::filesystem::path& folder) {
  const download::ModelCache cache(folder, "m");
  const std::optional<std::string> commit = cache.commit_of("main");
  if (!commit) throw UsageError("no commit");
  const download::FileNames names = cache.known_files(*commit);
  for (const std::string& file : download::small_files(names, download::Need::Weights))
    cache.knows_about(*commit, file);
  for (const std::string& file : download::weight_files(names, cache.snapshot(*commit))) expect_inside_cache({file});
}

}  // namespace

void parse_hub(std::string_view input) {
  Parts parts = split_parts(input);
  if (parts.contains("body")) return parse_answer(parts["headers"], parts["body"]);
  parse_cache(write_parts(parts));
}

Seeds hub_seeds() {
  const std::string hash(40, 'a');
  const std::string long_hash(64, 'b');
  return {
      join_parts({{"headers", "HTTP/1.1 200 OK\r\nETag: W/\"1-2\"\r\nContent-Length: 5\r\nContent-Range: bytes 1-4/5"},
                  {"body", R"({"sha": "c", "siblings": [{"rfilename": "a/config.json"}]})"}}),
      join_parts({{"headers", fmt::format("X-Linked-Etag: \"{}\"\r\nX-Linked-Size: 7\r\n"
                                          "Link: <?p=0>; rel=prev, <?p=2>; rel=\"next\"\r\n",
                                          hash)},
                  {"body", fmt::format(R"([{{"type": "directory", "path": "a"}}, {{"path": "a/b", "oid": "{}",
"size": 1}}, {{"path": "c", "lfs": {{"oid": "{}", "size": 2}}}}])",
                                       hash, long_hash)}}),
      join_parts({{"models--m/refs/main", "c\n"},
                  {"models--m/trees/c.json", R"({"files": {"tokenizer.json": {}, "shard-1.safetensors": {}}})"},
                  {"models--m/snapshots/c/model.safetensors.index.json", R"({"weight_map": {"a": "b"}})"}})};
}

}  // namespace braid::fuzz
