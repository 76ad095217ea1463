#include "data/stream.h"

#include "support/descriptor.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <span>

namespace braid::data {

class TextStream::Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;

  /// Takes from the front of `input`, and returns how much of `output` it has filled.
  virtual size_t step(std::string_view& input, std::span<char> output) = 0;

  bool at_end = false;  ///< Of a gzip member or a zstd frame. Another may follow.
};

namespace {

class Gunzip final : public TextStream::Decompressor {
 public:
  Gunzip() {
    constexpr int kGzipWindow = MAX_WBITS + 16;
    if (inflateInit2(&stream_, kGzipWindow) != Z_OK) throw Error("cannot start zlib");
  }
  ~Gunzip() override { inflateEnd(&stream_); }

  size_t step(std::string_view& input, std::span<char> output) override {
    if (at_end) {
      // Tapes and block devices pad a file with zeros, which gzip ignores.
      input.remove_prefix(std::min(input.find_first_not_of('\0'), input.size()));
      if (input.empty()) return 0;
      if (input.front() != '\x1F') throw UsageError("bytes that are not gzip follow the compressed data");
      inflateReset(&stream_);
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream_.avail_in = input.size();
    stream_.next_out = reinterpret_cast<Bytef*>(output.data());
    stream_.avail_out = output.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR)
      throw UsageError("{}", stream_.msg != nullptr ? stream_.msg : zError(status));
    at_end = status == Z_STREAM_END;
    input.remove_prefix(input.size() - stream_.avail_in);
    return output.size() - stream_.avail_out;
  }

 private:
  z_stream stream_{};
};

class Unzstd final : public TextStream::Decompressor {
 public:
  Unzstd() {
    constexpr int kWindowOfLongMode = 31;
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, kWindowOfLongMode);
  }

  size_t step(std::string_view& input, std::span<char> output) override {
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    ZSTD_outBuffer out{output.data(), output.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_isError(status) != 0) throw UsageError("{}", ZSTD_getErrorName(status));
    at_end = status == 0;
    input.remove_prefix(in.pos);
    return out.pos;
  }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

bool is_gzip(std::string_view start) { return start.starts_with("\x1F\x8B\x08"); }

bool is_skippable_zstd(std::string_view start) {
  return start.size() >= 4 && (start[0] & 0xF0) == 0x50 && start.substr(1, 3) == "\x2A\x4D\x18";
}

bool is_zstd(std::string_view start) { return start.starts_with("\x28\xB5\x2F\xFD") || is_skippable_zstd(start); }

TextStream::TextStream(const std::filesystem::path& path, size_t block)
    : path_(path), block_(block), file_(path, std::ios::binary) {
  read_raw();
  if (is_gzip(unused_)) decompressor_ = std::make_unique<Gunzip>();
  if (is_zstd(unused_)) decompressor_ = std::make_unique<Unzstd>();
}

TextStream::~TextStream() = default;

bool TextStream::read_raw() {
  raw_.resize(block_);
  if (!file_.read(raw_.data(), block_) && !file_.eof())
    throw UsageError("cannot read '{}': {}", path_.string(), detail::system_reason());
  unused_ = std::string_view(raw_).substr(0, file_.gcount());
  position_ += file_.gcount();
  return !unused_.empty();
}

bool TextStream::read_bytes(std::string& bytes) {
  const size_t before = bytes.size();
  while (bytes.size() == before) {
    const bool has_input = !unused_.empty() || read_raw();
    if (!has_input && (!decompressor_ || decompressor_->at_end)) return false;
    if (!decompressor_) {
      bytes += std::exchange(unused_, {});
      continue;
    }
    try {
      bytes.resize(before + block_);
      bytes.resize(before + decompressor_->step(unused_, std::span(bytes).subspan(before)));
      if (!has_input && bytes.size() == before && !decompressor_->at_end) throw UsageError("it is cut short");
    } catch (const UsageError& error) {
      throw UsageError("cannot decompress '{}' at byte {}: {}", path_.string(), position_ - std::ssize(unused_),
                       error.what());
    }
  }
  return true;
}

bool TextStream::read(std::string& text) {
  const size_t before = text.size();
  for (bool more = true; more && text.size() == before;) {
    bytes_.clear();
    more = read_bytes(bytes_);
    decoder_.decode(bytes_, /*is_last=*/!more, text);
    if (!more && decoder_.is_cut_short())
      throw UsageError("'{}' is UTF-16 text that is cut short: it ends within a character", path_.string());
  }
  return text.size() > before;
}

}  // namespace braid::data
