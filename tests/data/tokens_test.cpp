#include "data/trailer.h"
#include "support/checksum.h"
#include "tests/data/fixture.h"

#include <sys/resource.h>

#include <algorithm>

namespace braid::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using test::throws;
using ::testing::ElementsAre;

class TokenFiles : public Data {
 protected:
  fs::path array(const std::string& name, const std::string& type, const std::vector<int64_t>& values) const {
    return file(name, npy(type, fmt::format("{},", values.size()), packed(type.back() - '0', values)));
  }
  fs::path pair(const std::string& output, const std::string& prompt, const std::string& completion) const {
    prepare_bytes({file("a.jsonl", fmt::format(R"({{"prompt": "{}", "completion": "{}"}})", prompt, completion))},
                  output);
    return folder / output;
  }
  static Tokens open(const fs::path& path, Rules rules = Rules::Current) { return {{path}, 1 << 20, rules}; }
};

TEST_F(TokenFiles, AMaskIsFoundThroughLinksOrMissedAloud) {
  const fs::path tokens = pair("t.npy", "ab", "c");
  create_directory(folder / "links");
  create_symlink("../t.npy", folder / "links/one.npy");
  create_symlink("links/one.npy", folder / "two.npy");
  EXPECT_THAT(mask_of(open(folder / "two.npy")), ElementsAre(0, 0, 1, 1));
  EXPECT_EQ(open(folder / "two.npy").files().size(), 2);

  copy_file(tokens, folder / "copy.npy");
  EXPECT_THAT([&] { open(folder / "copy.npy"); }, throws("copy.mask.npy", "missing"));
  copy_file(mask_path(pair("other.npy", "a", "bc")), folder / "copy.mask.npy");
  EXPECT_THAT([&] { open(folder / "copy.npy"); }, throws("copy.mask.npy", "other tokens"));
  array("copy.mask.npy", "|b1", {0, 1, 0, 1});
  EXPECT_THAT(mask_of(open(folder / "copy.npy")), ElementsAre(0, 1, 0, 1));
}

TEST_F(TokenFiles, AMaskHoldsOnlyZerosAndOnes) {
  const fs::path tokens = array("t.npy", "|u1", {1, 2, 3});
  array("t.mask.npy", "<i8", {1, -100, 0});
  EXPECT_THAT([&] { open(tokens).digest(); }, throws("t.mask.npy", "-100 at position 1"));
  EXPECT_THAT([&] { mask_of(open(tokens)); }, throws("t.mask.npy", "-100 at position 1"));
  EXPECT_THAT(mask_of(open(tokens, Rules::Original)), ElementsAre(1, 1, 0));
  EXPECT_THAT([&] { open(array("b.npy", "|b1", {1})); }, throws("b.npy", "tokens are integers"));
}

TEST_F(TokenFiles, TheTokenizerIsRecorded) {
  const auto prepared_with = [&](const std::string& name, const TokenizerFiles& files) {
    prepare_bytes({file("text", "abc")}, name, {.tokenizer_files = files});
    return folder / name;
  };
  const TokenizerFiles files = byte_tokenizer_files();
  TokenizerFiles respaced = files;
  respaced[kTokenizerFile].insert(1, "\n ");
  TokenizerFiles other = files;
  other[kTokenizerFile].replace(other[kTokenizerFile].find("\"a\":97"), 6, "\"a\":256");
  const fs::path first = prepared_with("1.npy", files);
  const fs::path unrecorded = array("0.npy", "|u1", {1});

  EXPECT_THAT(open(unrecorded).tokenizer(), ::testing::IsEmpty());
  EXPECT_EQ(Tokens({unrecorded, first, prepared_with("2.npy", respaced)}, 256).tokenizer(), files);
  EXPECT_THAT([&] { Tokens({first, prepared_with("3.npy", other)}, 256).tokenizer(); },
              throws("1.npy", "3.npy", "different tokenizers"));
  resize_file(first, file_size(first) - 1);
  EXPECT_THAT([&] { open(first); }, throws("1.npy", "cut short"));
}

TEST_F(TokenFiles, BytesAfterAForeignArrayAreRefused) {
  const fs::path twice = file("t.npy", npy("|u1", "1,", "a") + npy("|u1", "1,", "b"));
  EXPECT_THAT([&] { open(twice); }, throws("t.npy", "after its array"));
  EXPECT_EQ(text_of(open(twice, Rules::Original)), "a");
}

TEST_F(TokenFiles, AChangeDuringARunIsAnErrorThatNamesTheFile) {
  const auto after = [&](const auto& change) {
    const fs::path path = array("t.npy", "|u1", {1, 2, 3});
    const Tokens tokens = open(path);
    change(path);
    return [tokens] { return values_of(tokens); };
  };
  const auto overwrite = [&](const fs::path&) { array("t.npy", "|u1", {1, 5, 3}); };
  const auto overwrite_unseen = [&](const fs::path& path) {
    const auto time = last_write_time(path);
    overwrite(path);
    last_write_time(path, time);
  };
  EXPECT_THAT(after(overwrite), throws<Error>("t.npy", "overwritten"));
  EXPECT_THAT(after(overwrite_unseen), throws<Error>("t.npy", "overwritten"));
  EXPECT_THAT(after([](const fs::path& path) { resize_file(path, 0); }), throws<Error>("t.npy", "truncated"));
  EXPECT_THAT(after([](const fs::path& path) { remove(path); }), throws<Error>("t.npy", "removed"));
  EXPECT_THAT(after([&](const fs::path& path) { rename(array("new.npy", "|u1", {1, 5, 3}), path); }),
              throws<Error>("t.npy", "replaced"));
  const auto touch_metadata = [&](const fs::path& path) {
    permissions(path, fs::perms::owner_all);
    create_hard_link(path, folder / "link");
  };
  EXPECT_THAT(after(touch_metadata)(), ElementsAre(1, 2, 3));
}

TEST_F(TokenFiles, AWriteBetweenTheSampledPartsIsNoticedToo) {
  const fs::path path = file("large", std::string(1000, 'a'));
  const StampedFile stamped(path, /*sampled_bytes=*/30);
  permissions(path, fs::perms::owner_all);
  EXPECT_EQ(stamped.read(0, 1), "a");
  detail::FileStamp::of(path);  // It waits for the file system's clock to tick.
  const auto time = last_write_time(path);
  file("large", std::string(100, 'a') + 'b' + std::string(899, 'a'));
  last_write_time(path, time);
  EXPECT_THAT([&] { stamped.read(0, 1); }, throws<Error>("large", "overwritten"));
}

TEST_F(TokenFiles, ShardsMayOutnumberTheOpenFilesAllowed) {
  std::vector<fs::path> shards;
  for (int i = 0; i < 300; ++i) shards.push_back(array(fmt::format("{}.npy", i), "<u2", {i}));
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit few{64, usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  EXPECT_NO_THROW(EXPECT_EQ(Tokens(shards, 300).digest().largest, 299));
  setrlimit(RLIMIT_NOFILE, &usual);
}

TEST_F(TokenFiles, TheDigestIsAsDefinedHoweverTheTokensAreStored) {
  constexpr int64_t kBlock = 1 << 16;
  std::vector<int64_t> tokens((2 * kBlock) + 5, 7);
  std::vector<int64_t> mask(tokens.size(), 1);
  tokens[kBlock + 10] = 300;
  tokens.back() = 70'000;
  mask[kBlock + 9] = 0;
  const auto part = [](const std::vector<int64_t>& all, int64_t begin, int64_t end) {
    return std::vector(all.begin() + begin, all.begin() + std::min(end, std::ssize(all)));
  };
  const std::string expected = detail::checksum(
      "\1" + packed(1, part(tokens, 0, kBlock)) + "\0\2"s + packed(2, part(tokens, kBlock, 2 * kBlock)) + "\1" +
      packed(1, part(mask, kBlock, 2 * kBlock)) + "\4" + packed(4, part(tokens, 2 * kBlock, INT64_MAX)) + '\0');

  array("whole.mask.npy", "<i4", mask);
  const Tokens::Digest digest = open(array("whole.npy", "<i8", tokens)).digest();
  EXPECT_EQ(digest.checksum, expected);
  EXPECT_EQ(digest.largest, 70'000);

  array("b.mask.npy", "|b1", part(mask, kBlock + 3, kBlock + 20));
  const Tokens parts({array("a.npy", "|u1", part(tokens, 0, kBlock + 3)), array("empty.npy", "|u1", {}),
                      array("b.npy", "<u2", part(tokens, kBlock + 3, kBlock + 20)),
                      array("c.npy", "<i4", part(tokens, kBlock + 20, INT64_MAX))},
                     70'001);
  EXPECT_EQ(parts.digest().checksum, expected);
  EXPECT_THAT(parts.ends(), ElementsAre(kBlock + 3, kBlock + 3, kBlock + 20, tokens.size()));
  EXPECT_EQ(values_of(parts), tokens);
  EXPECT_EQ(open(folder / "a.npy").digest().checksum,
            open(array("wide.npy", "<i4", part(tokens, 0, kBlock + 3))).digest().checksum);
  EXPECT_EQ(open(file("big.npy", npy(">u2", "1,", "\1\2"))).digest().checksum, detail::checksum("\2\2\1\0"s));
}

TEST_F(TokenFiles, WideTokensInABinFileAreReadFromTheIndexOrRefused) {
  std::vector<int64_t> tokens;
  for (int64_t i = 0; i < 40; ++i) tokens.push_back(i * 3001);
  const fs::path wide = file("t.bin", packed(4, tokens));
  EXPECT_THAT([&] { open(wide); }, throws("t.bin", "32-bit", ".idx"));
  EXPECT_THAT([&] { open(file("long.bin", packed(8, {1, 2, 3, 4}))); }, throws("long.bin", "32-bit or wider"));
  EXPECT_EQ(open(file("narrow.bin", packed(2, tokens))).size(), 40);

  const auto index = [](char code) {
    return "MMIDIDX\0\0"s + packed(8, {1}) + code + packed(8, {2, 3}) + packed(4, {30, 10}) +
           packed(8, {0, 120, 0, 1, 2});
  };
  file("t.idx", index(4));
  EXPECT_EQ(values_of(open(wide)), tokens);
  EXPECT_THAT(open(wide).files(), ElementsAre(wide, folder / "t.idx"));
  EXPECT_EQ(open(wide, Rules::Original).size(), 80);
  file("t.idx", index(8));
  EXPECT_THAT([&] { open(wide); }, throws("t.bin", "t.idx", "160 bytes"));
  file("t.idx", index(7));
  EXPECT_THAT([&] { open(wide); }, throws("t.idx", "dtype code 7"));
}

TEST_F(TokenFiles, ADamagedTrailerOrIndexIsRefusedOrChangesNoToken) {
  const std::string trailer = Trailer::format("", {{kTokenizerFile, "{}"}});
  const std::string index =
      "MMIDIDX\0\0"s + packed(8, {1}) + '\1' + packed(8, {1, 2}) + packed(4, {2}) + packed(8, {0});
  std::vector<fs::path> paths;
  for (const char byte : {'9', '\xFF'}) {
    for (size_t at = 0; at < trailer.size(); ++at) {
      const std::string damaged = std::string(trailer).replace(at, 1, 1, byte);
      paths.push_back(file(fmt::format("{}.npy", paths.size()), npy("|u1", "2,", "ab") + damaged));
    }
    for (size_t at = 0; at < index.size(); ++at) {
      paths.push_back(file(fmt::format("{}.bin", paths.size()), "ab"));
      detail::write_file(index_path(paths.back()), std::string(index).replace(at, 1, 1, byte));
    }
  }
  size_t refused = 0;
  for (const fs::path& path : paths) {
    try {
      open(path).tokenizer();
      EXPECT_EQ(text_of(open(path)), "ab") << path;
    } catch (const UsageError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, paths.size() * 3 / 4);
}

TEST_F(TokenFiles, OtherKindsOfBinFileAreRefused) {
  const auto llmc = [&](int64_t magic, const std::string& body) {
    return file("t.bin", packed(4, {magic, 1, 2}) + std::string(1012, '\0') + body);
  };
  EXPECT_THAT(values_of(open(llmc(20240520, "\1\0\2\0"s))), ElementsAre(1, 2));
  EXPECT_THAT([&] { open(llmc(20240520, "\1\0\2\0\3"s)); }, throws("t.bin", "header says 2 tokens"));
  EXPECT_THAT([&] { open(llmc(20240522, "abcd")); }, throws("t.bin", "evaluation"));
  EXPECT_THAT([&] { open(llmc(20240328, "abcd")); }, throws("t.bin", "20240328"));
  EXPECT_THAT([&] { open(file("pytorch_model.bin", "PK\3\4abcd")); }, throws("pytorch_model.bin", "zip"));
}

}  // namespace
}  // namespace braid::data
