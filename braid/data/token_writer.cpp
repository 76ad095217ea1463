#include <braid/data/inputs.h>
#include <braid/data/npy.h>
#include <braid/data/token_writer.h>

#include <random>

namespace braid::data {
namespace {

// Of one length whatever the size, so that it can be written last.
std::string npy_header(size_t width, int64_t size) {
  constexpr size_t kText = 118;
  const std::string_view type = width == 1 ? "|u1" : width == 2 ? "<u2" : "<i4";
  const std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({},), }}", type, size);
  return std::string(kNpyMagic) + std::string{'\1', '\0', static_cast<char>(kText), '\0'} +
         fmt::format("{:{}}\n", text, kText - 1);
}

}  // namespace

TokenWriter::Array::Array(const std::filesystem::path& path, size_t width)
    : file_(path), width_(width), buffer_(npy_header(width, 0)) {}

void TokenWriter::Array::append(int32_t value) {
  constexpr size_t kBuffered = 1 << 20;
  for (size_t byte = 0; byte < width_; ++byte) buffer_ += static_cast<char>(value >> (8 * byte));
  if (buffer_.size() < kBuffered) return;
  file_.append(buffer_);
  buffer_.clear();
}

void TokenWriter::Array::finish(int64_t size) {
  file_.append(buffer_);
  file_.overwrite(0, npy_header(width_, size));
  file_.finish();
}

// Several hosts may be writing the same file, so each has a name of its own for it.
TokenWriter::TokenWriter(std::filesystem::path path, int64_t vocabulary)
    : path_(std::move(path)),
      partial_(detail::partial_name(fmt::format("{}.{:08x}", path_.string(), std::random_device()()))),
      tokens_(partial_, vocabulary <= (1 << 8)    ? 1
                        : vocabulary <= (1 << 16) ? 2
                                                  : 4) {}

TokenWriter::~TokenWriter() {
  std::error_code renamed_already;
  remove(partial_, renamed_already);
  remove(mask_path(partial_), renamed_already);
}

void TokenWriter::append(std::span<const int32_t> tokens, bool learnt) {
  if (!learnt && !tokens.empty() && !mask_) {
    mask_.emplace(mask_path(partial_), 1);
    for (int64_t i = 0; i < size_; ++i) mask_->append(1);
  }
  for (const int32_t token : tokens) {
    tokens_.append(token);
    if (mask_) mask_->append(learnt ? 1 : 0);
  }
  size_ += std::ssize(tokens);
}

void TokenWriter::finish() {
  tokens_.finish(size_);
  if (mask_) {
    mask_->finish(size_);
    detail::rename_durably(mask_path(partial_), mask_path(path_));
  } else {
    remove(mask_path(path_));
  }
  detail::rename_durably(partial_, path_);
}

}  // namespace braid::data
