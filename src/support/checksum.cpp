#include "support/checksum.h"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace braid::detail {

struct Checksum::State : XXH3_state_t {};

uint64_t hash_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string checksum(std::string_view bytes) { return fmt::format("{:016x}", hash_of(bytes)); }

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(state_.get()); }

Checksum::~Checksum() = default;

void Checksum::add(std::string_view bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }

std::string Checksum::text() const { return fmt::format("{:016x}", XXH3_64bits_digest(state_.get())); }

}  // namespace braid::detail
