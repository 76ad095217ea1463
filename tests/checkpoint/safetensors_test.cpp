#include "checkpoint/safetensors.h"

#include <braid/checkpoint/safetensors.h>

#include "support/files.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"

#include <random>

namespace braid {
namespace {

using test::throws;

std::string bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()};
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape, offsets);
}

std::string contents(const std::string& entries, const std::string& data) {
  const std::string header = "{" + entries + "}";
  return bytes_of(at::scalar_tensor(std::ssize(header), at::kLong)) + header + data;
}

class Safetensors : public ::testing::Test {
 protected:
  NamedTensors read(const std::string& bytes) const {
    detail::write_file(folder / "w.safetensors", bytes);
    return detail::read_safetensors(folder / "w.safetensors").tensors;
  }
  TensorStore read_index(std::string_view places) const {
    detail::write_file(folder / "model.safetensors.index.json", fmt::format(R"({{"weight_map": {{{}}}}})", places));
    return TensorStore(folder.path());
  }

  test::TempFolder folder;
};

TEST_F(Safetensors, ReadsMatricesScalarsAndEmptyTensorsAtAnyAlignment) {
  const at::Tensor matrix = at::arange(6, at::kFloat).view({2, 3});
  const at::Tensor scalar = at::scalar_tensor(1.5, at::kBFloat16);
  for (int padding = 0; padding < 4; ++padding) {
    const NamedTensors tensors = read(contents(R"("__metadata__":{"format":"pt"},)" + entry("m", "F32", "2,3", "0,24") +
                                                   "," + entry("s", "BF16", "", "24,26") + "," +
                                                   entry("e", "I64", "0,5", "26,26") + std::string(padding, ' '),
                                               bytes_of(matrix) + bytes_of(scalar)));
    ASSERT_EQ(tensors.size(), 3);
    EXPECT_TRUE(tensors.at("m").equal(matrix));
    EXPECT_TRUE(tensors.at("s").equal(scalar));
    EXPECT_EQ(tensors.at("e").sizes(), at::IntArrayRef({0, 5}));
  }
}

TEST_F(Safetensors, RefusesAHeaderThatDoesNotFitTheData) {
  const auto reading = [&](const std::string& entries) {
    return [this, entries] { read(contents(entries, "12345678")); };
  };
  EXPECT_THAT(reading(entry("w", "F32", "3", "0,12")), throws("'w'", "w.safetensors", "cut short"));
  EXPECT_THAT(reading(entry("w", "F32", "3", "0,8")), throws("[3]", "8 bytes"));
  EXPECT_THAT(reading(entry("w", "U8", "4294967296,4294967296", "0,0")), throws("does not fit"));
  EXPECT_THAT(reading(entry("w", "U8", "8", "-8,0")), throws("whole numbers"));
  EXPECT_THAT(reading(entry("w", "F4", "8", "0,4")), throws("F4"));
  EXPECT_THAT(reading(R"("w":)" + std::string(1000, '[')), throws("nested"));
  EXPECT_THAT([&] { read(""); }, throws("not a safetensors file"));
  EXPECT_THAT([&] { read("version 1\noid sha256:0\n"); }, throws("git lfs pull"));
}

TEST_F(Safetensors, RefusesTensorsThatOverlapOrLeaveBytesOver) {
  const auto reading = [&](const char* name, const char* size, const char* offsets) {
    return [=, this] {
      read(contents(entry("a", "U8", "4", "0,4") + "," + entry(name, "U8", size, offsets), "12345678"));
    };
  };
  EXPECT_THAT(reading("b", "5", "3,8"), throws("'a' and 'b' overlap", "w.safetensors"));
  EXPECT_THAT(reading("b", "4", "0,4"), throws("overlap"));
  EXPECT_THAT(reading("b", "3", "5,8"), throws("byte 4", "no tensor"));
  EXPECT_THAT(reading("b", "3", "4,7"), throws("byte 7", "no tensor"));
  EXPECT_THAT(reading("a", "4", "4,8"), throws("byte 0", "no tensor"));
}

TEST_F(Safetensors, ADamagedFileIsRefusedOrGivesOnlyItsOwnBytes) {
  std::mt19937 random(3);
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = contents(entry("w", "U8", "2,4", "0,8"), std::string(8, 'x'));
    bytes[random() % (bytes.size() - 8)] = "0123456789-,[]\"\xFF"[random() % 16];
    try {
      for (const auto& [name, tensor] : read(bytes)) EXPECT_EQ(bytes_of(tensor), std::string(tensor.nbytes(), 'x'));
    } catch (const UsageError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 400);
}

TEST_F(Safetensors, WritesAnyStridesAndReadsBoxesInsideATensor) {
  const at::Tensor matrix = at::arange(12, at::kFloat).view({3, 4}).t().requires_grad_();
  write_safetensors(folder / "model.safetensors", {{"matrix", matrix}});
  TensorStore store(folder.path());
  EXPECT_TRUE(store.whole("matrix").equal(matrix));
  const at::Tensor box = at::empty({2, 2}, at::kDouble);
  store.read("matrix", {2, 1}, box);
  EXPECT_TRUE(box.equal(matrix.slice(0, 2).slice(1, 1).to(at::kDouble)));

  EXPECT_THAT([&] { store.read("matrix", {3, 1}, box); }, throws("[3, 1]", "'matrix'", "[4, 3]"));
  EXPECT_THAT([&] { store.verify("matrix", {0}, {1}); }, throws("not inside"));
  EXPECT_THAT([&] { store.whole("other"); }, throws("no tensor 'other'"));
  EXPECT_THAT([&] { write_safetensors(folder / "bad", {{"none", at::Tensor()}}); }, throws("'none'", "defined"));
}

TEST_F(Safetensors, AnIndexJoinsTheFilesInItsOwnFolder) {
  detail::write_file(folder / "one", contents(entry("a", "U8", "1", "0,1"), "A"));
  detail::write_file(folder / "two", contents(entry("b", "U8", "1", "0,1"), "B"));
  TensorStore store = read_index(R"("a": "one", "b": "two")");
  EXPECT_EQ(bytes_of(store.whole("a")) + bytes_of(store.whole("b")), "AB");
  EXPECT_THAT(store.files(),
              ::testing::ElementsAre(folder / "model.safetensors.index.json", folder / "one", folder / "two"));

  detail::write_file(folder / "again", contents(entry("a", "U8", "1", "0,1"), "Z"));
  EXPECT_THAT([&] { read_index(R"("a": "one", "b": "again")"); }, throws("'a'", "twice", "again", "one"));
  EXPECT_THAT([&] { read_index(R"("a": "three")"); }, throws("three", "No such file"));
  EXPECT_THAT([&] { read_index(R"("a": "../one")"); }, throws("not a file in its folder"));
}

}  // namespace
}  // namespace braid
