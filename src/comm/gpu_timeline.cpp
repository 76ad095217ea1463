#include <braid/comm/gpu_timeline.h>
#include <braid/error.h>

#include "torch_internals/device.h"

#include <c10/core/Event.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace braid {
namespace {

c10::Event timed_event(c10::Stream stream) {
  c10::Event event(stream.device_type(), detail::kTimedEvent);
  event.record(stream);
  return event;
}

}  // namespace

struct GpuTimeline::Recording {
  struct Span {
    Timeline::Kind kind;
    std::string name;
    c10::Stream stream;
    c10::Event start;
    std::optional<c10::Event> end = {};
  };

  /// A span that has begun.
  struct Open {
    Open(std::shared_ptr<Recording> owner, Span span) : owner(std::move(owner)), span(std::move(span)) {}
    Open(const Open&) = delete;
    Open& operator=(const Open&) = delete;
    ~Open() {
      try {
        span.end = timed_event(span.stream);
        const std::scoped_lock lock(mutex);
        owner->spans.push_back(std::move(span));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed fails its next call too
      }
    }

    std::shared_ptr<Recording> owner;
    Span span;
  };

  static inline std::mutex mutex;  // Guards `active`, and the spans of all recordings.
  static inline std::map<c10::DeviceIndex, std::shared_ptr<Recording>> active;

  c10::Stream main;
  std::vector<Span> spans = {};
};

GpuTimeline::GpuTimeline(c10::Device device) {
  if (device.is_cpu() || !device.has_index())
    throw UsageError("a GpuTimeline needs one GPU, such as cuda:0, but got {}", device.str());
  recording_ = std::make_shared<Recording>(Recording{detail::current_stream(device)});
  const std::scoped_lock lock(Recording::mutex);
  if (!Recording::active.emplace(device.index(), recording_).second)
    throw UsageError("{} has a GpuTimeline already; stop that one first", device.str());
  Timeline::of_this_thread().set_mirror(
      [device](Timeline::Kind kind, const std::string& name) { return span(device, kind, [&] { return name; }); });
}

GpuTimeline::~GpuTimeline() { detach(); }

void GpuTimeline::detach() {
  const std::scoped_lock lock(Recording::mutex);
  if (std::erase_if(Recording::active, [&](const auto& item) { return item.second == recording_; }) > 0)
    Timeline::of_this_thread().set_mirror(nullptr);
}

std::shared_ptr<void> GpuTimeline::span(c10::Device device, Timeline::Kind kind,
                                        const std::function<std::string()>& name) {
  std::unique_lock lock(Recording::mutex);
  const auto found = Recording::active.find(device.index());
  if (found == Recording::active.end()) return nullptr;
  const std::shared_ptr<Recording> recording = found->second;
  lock.unlock();
  const c10::Stream stream = detail::current_stream(device);
  return std::make_shared<Recording::Open>(recording, Recording::Span{kind, name(), stream, timed_event(stream)});
}

std::vector<GpuTimeline::Spans> GpuTimeline::stop() {
  detach();
  std::unique_lock lock(Recording::mutex);
  const std::vector<Recording::Span> spans = std::exchange(recording_->spans, {});
  lock.unlock();
  for (const Recording::Span& span : spans) span.end->synchronize();

  // CUDA gives only the time between two events. The GPU is idle now, so it comes to one more event at once.
  const c10::Event last = timed_event(recording_->main);
  last.synchronize();
  const Timeline::Clock::time_point now = Timeline::Clock::now();
  const auto time_of = [&](const c10::Event& event) {
    const std::chrono::duration<double, std::milli> ago(event.elapsedTime(last));
    return now - std::chrono::duration_cast<Timeline::Clock::duration>(ago);
  };

  std::vector<c10::Stream> streams{recording_->main};
  std::vector<Spans> result(1);
  for (const auto& [kind, name, stream, start, end] : spans) {
    const auto index = std::ranges::find(streams, stream) - streams.begin();
    if (index == std::ssize(streams)) {
      streams.push_back(stream);
      result.emplace_back();
    }
    result[index].push_back({kind, name, time_of(start), time_of(*end)});
  }
  return result;
}

}  // namespace braid
