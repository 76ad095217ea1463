#include "comm/shm/queue.h"

#include "comm/shm/fold.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace braid::detail::shm {
namespace {

/// The most that one call moves on one ring. The peer works on one chunk while this rank copies the next.
constexpr size_t kChunk = size_t{128} << 10;

static_assert(sizeof(Header) <= kCacheLine);

void skip(Stream& stream, size_t bytes) {
  stream.offset += bytes;
  if (stream.offset < stream.runs[stream.run].size()) return;
  stream.offset = 0;
  ++stream.run;
}

bool all_done(const std::vector<Stream>& streams) {
  return std::ranges::all_of(streams, [](const Stream& stream) { return stream.done(); });
}

}  // namespace

uint64_t Queue::add(Request request) {
  for (Step& step : plan(request, roster_.rank, roster_.size())) {
    entries_.push_back({std::move(step), std::nullopt, request.operation});
  }
  entries_.back().request = std::move(request);
  return ++added_;
}

bool Queue::send() {
  if (sent_ >= entries_.size()) return false;
  Step& step = entries_[sent_].step;
  if (step.follows && sent_ > 0) return false;
  bool moved = false;
  for (Stream& stream : step.outgoing) moved |= write(stream);
  if (!all_done(step.outgoing)) return moved;
  ++sent_;
  return true;
}

bool Queue::receive() {
  if (entries_.empty()) return false;
  Entry& entry = entries_.front();
  Step& step = entry.step;
  bool moved = false;
  for (Stream& stream : step.incoming) {
    moved |= read_header(stream);
    if (step.terms.empty()) moved |= read(stream);
  }
  if (!step.terms.empty()) moved |= reduce(step);
  if (moved) return true;

  // Local copies come last, so that they fill the time spent waiting for peers.
  if (!step.copies.empty()) {
    std::memmove(step.copies.back().first.data(), step.copies.back().second, step.copies.back().first.size());
    step.copies.pop_back();
    return true;
  }
  if (sent_ == 0 || !all_done(step.incoming)) return false;
  if (entry.request) {
    if (entry.request->finish) entry.request->finish();
    ++ended_;
  }
  entries_.pop_front();
  --sent_;
  return true;
}

bool Queue::write(Stream& stream) const {
  const Ring ring = ring_to(stream);
  bool moved = false;
  for (size_t bytes = 0; bytes < kChunk && !stream.done();) {
    const Bytes room = ring.writable();
    if (room.empty()) break;
    moved = true;
    if (!std::exchange(stream.header_passed, true)) {
      std::memcpy(room.data(), &stream.header, sizeof(Header));
      ring.wrote(sizeof(Header));
      continue;
    }
    const size_t count = std::min({room.size(), stream.rest().size(), kChunk});
    std::memcpy(room.data(), stream.rest().data(), count);
    ring.wrote(count);
    skip(stream, count);
    bytes += count;
  }
  if (moved) segment_.doorbell(stream.peer).ring();
  return moved;
}

bool Queue::read_header(Stream& stream) const {
  if (stream.header_passed) return false;
  const Ring ring = ring_from(stream);
  if (ring.readable().empty()) return false;
  Header theirs;
  std::memcpy(&theirs, ring.readable().data(), sizeof(Header));
  stream.header.expect(theirs, stream.peer, roster_, entries_.front().operation, ended_ + 1);
  ring.read(sizeof(Header));
  segment_.doorbell(stream.peer).ring();
  stream.header_passed = true;
  return true;
}

bool Queue::read(Stream& stream) const {
  if (!stream.header_passed || stream.done()) return false;
  const Ring ring = ring_from(stream);
  const Bytes data = ring.readable();
  const size_t count = std::min({data.size(), stream.rest().size(), kChunk});
  if (count == 0) return false;
  std::memcpy(stream.rest().data(), data.data(), count);
  ring.read(count);
  segment_.doorbell(stream.peer).ring();
  skip(stream, count);
  return true;
}

// Reduces as much as has arrived from every peer, straight out of the rings. The incoming streams move together.
bool Queue::reduce(Step& step) {
  const Stream& position = step.incoming.front();
  if (position.done()) return false;
  size_t count = std::min(position.rest().size(), kChunk);
  sources_.resize(roster_.size());
  for (const Stream& stream : step.incoming) {
    const Bytes data = stream.header_passed ? ring_from(stream).readable() : Bytes();
    sources_[stream.peer] = data.data();
    count = std::min(count, data.size());
  }
  for (const Stream& stream : step.outgoing) {
    if (step.in_place && stream.run == position.run) count = std::min(count, stream.offset - position.offset);
  }
  if (count == 0) return false;

  const Term& term = step.terms[position.run];
  sources_[roster_.rank] = term.data + position.offset;
  fold(position.rest().first(count), sources_, term.type, position.header.reduce);
  for (Stream& stream : step.incoming) {
    ring_from(stream).read(count);
    segment_.doorbell(stream.peer).ring();
    skip(stream, count);
  }
  return true;
}

std::string Queue::describe() const { return roster_.describe(entries_.front().operation, ended_ + 1); }

std::vector<int> Queue::awaited() const {
  const Step& step = entries_.front().step;
  std::vector<int> peers;
  for (const Stream& stream : step.incoming) {
    if (!stream.done() && ring_from(stream).readable().empty()) peers.push_back(stream.peer);
  }
  // A full ring is the peer's doing only if that peer is not itself waiting for a third rank's data.
  if (!peers.empty()) return peers;
  for (const Stream& stream : step.outgoing) {
    if (!stream.done() && ring_to(stream).writable().empty()) peers.push_back(stream.peer);
  }
  return peers;
}

}  // namespace braid::detail::shm
