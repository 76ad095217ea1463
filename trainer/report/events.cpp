// The file is a TFRecord: each record is a length of 8 bytes, its checksum, the data and its checksum. The data is an
// Event in the wire format of protocol buffers, whose fields are written here by their numbers.

#include "report/events.h"

#include "support/descriptor.h"

#include <array>
#include <bit>
#include <chrono>

namespace braid::report {
namespace {

constexpr int kSummary = 5;

template <typename T>
std::string little_endian(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

/// CRC-32C, rotated and shifted as TFRecord has it.
std::string masked_checksum(std::string_view bytes) {
  uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82F63B78 : 0);
  }
  return little_endian<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8);
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>((value & 0x7F) | 0x80);
  return bytes + static_cast<char>(value);
}

std::string integer_field(uint64_t number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(uint64_t number, double value) { return varint((number << 3) | 1) + little_endian(value); }
std::string float_field(uint64_t number, float value) { return varint((number << 3) | 5) + little_endian(value); }
std::string bytes_field(uint64_t number, const std::string& value) {
  return varint((number << 3) | 2) + varint(value.size()) + value;
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step)
    : path_(folder / fmt::format("events.out.tfevents.{:.6f}.braid", wall_time())) {
  constexpr int kFileVersion = 3;
  constexpr int kSessionLog = 7;
  constexpr int kStart = 1;
  create_directories(folder);
  file_.open(path_, std::ios::binary);
  write_event(0, bytes_field(kFileVersion, "brain.Event:2"));
  write_event(first_step, bytes_field(kSessionLog, integer_field(1, kStart)));
}

void EventFile::add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
  std::string values;
  for (const auto& [tag, value] : scalars)
    values += bytes_field(1, bytes_field(1, tag) + float_field(2, static_cast<float>(value)));
  write_event(step, bytes_field(kSummary, values));
}

void EventFile::add_histogram(int64_t step, const std::string& tag, const std::vector<int64_t>& counts) {
  constexpr int kHistogram = 5;
  std::array<double, 3> moments{};  // The number of values, their sum, and the sum of their squares.
  std::string limits;
  std::string buckets;
  double value = 0;
  for (const int64_t count : counts) {
    const auto times = static_cast<double>(count);
    moments = {moments[0] + times, moments[1] + (times * value), moments[2] + (times * value * value)};
    limits += little_endian(value++ + 0.5);
    buckets += little_endian(times);
  }
  const std::string histogram = double_field(1, -0.5) + double_field(2, value - 0.5) + double_field(3, moments[0]) +
                                double_field(4, moments[1]) + double_field(5, moments[2]) + bytes_field(6, limits) +
                                bytes_field(7, buckets);
  write_event(step, bytes_field(kSummary, bytes_field(1, bytes_field(1, tag) + bytes_field(kHistogram, histogram))));
}

void EventFile::write_event(int64_t step, const std::string& fields) {
  const std::string event = double_field(1, wall_time()) + integer_field(2, step) + fields;
  const std::string length = little_endian<uint64_t>(event.size());
  file_ << length + masked_checksum(length) + event + masked_checksum(event);
  if (!file_.flush()) throw Error("writing '{}' failed: {}", path_.string(), detail::system_reason());
}

}  // namespace braid::report
