#pragma once

/// \file
/// Records what a GPU's streams do, and when.

#include <braid/monitor/timeline.h>

#include <c10/core/Device.h>

namespace braid {

/// Records how a GPU spends its time. The spans of a thread's `Timeline` show when the host enqueued work, and those of
/// a `GpuTimeline` show when the GPU did that work. Each span of the constructing thread's `Timeline` gets a copy on
/// the GPU's current stream, while that timeline traces. NCCL's operations get spans on their own streams, and a stream
/// that waits for one gets a span of the kind `Waiting`.
///
/// A span costs two CUDA events, and the host waits for nothing until `stop`. A GPU has one timeline at a time.
class GpuTimeline {
 public:
  /// The spans of one stream.
  using Spans = std::vector<Timeline::Span>;

  /// Starts recording. The same thread must destroy the timeline.
  explicit GpuTimeline(c10::Device device);
  GpuTimeline(const GpuTimeline&) = delete;
  GpuTimeline& operator=(const GpuTimeline&) = delete;
  ~GpuTimeline();

  /// Begins a span on the current stream of `device`, which ends when the returned object is destroyed. Any thread may
  /// call the function. Without a timeline for `device`, the function does nothing, and does not call `name`.
  static std::shared_ptr<void> span(c10::Device device, Timeline::Kind kind, const std::function<std::string()>& name);

  /// Ends the recording, and waits for the GPU. Returns each stream's spans in the order in which they ended, with
  /// times on the host's clock. The first stream is the one that was current when the timeline was constructed.
  std::vector<Spans> stop();

 private:
  struct Recording;

  void detach();

  std::shared_ptr<Recording> recording_;
};

}  // namespace braid
