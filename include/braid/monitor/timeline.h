#pragma once

/// \file
/// Records how a thread divides its time between computing, communicating and waiting.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace braid {

/// Records how one thread spends its time. braid opens a span for each pipeline action, each collective and each wait
/// for another rank, and a program may add spans of its own with `Scope`. A timeline always adds up the time spent
/// waiting, and keeps the spans themselves only between `start_tracing` and `stop_tracing`.
class Timeline {
 public:
  /// The clock of all spans, which never goes backwards.
  using Clock = std::chrono::steady_clock;

  /// What a thread does during a span.
  enum class Kind : uint8_t {
    Compute,        ///< The thread computes, as in a pipeline stage's forward or backward pass.
    Communication,  ///< The thread issues or runs a collective or a transfer.
    Waiting,        ///< The thread waits for another rank. `waited` sums these spans.
  };

  /// One interval of a thread's time.
  struct Span {
    Kind kind;                ///< What the thread did.
    std::string name;         ///< The label in a trace, such as a pipeline action's name.
    Clock::time_point start;  ///< When the span's `Scope` was constructed.
    Clock::time_point end;    ///< When the span's `Scope` was destroyed.
  };

  /// Begins a copy of a span on another timeline. The copy ends when the returned object is destroyed.
  using Mirror = std::function<std::shared_ptr<void>(Kind kind, const std::string& name)>;

  /// Records a span on this thread's timeline, from its construction to its destruction. Spans may nest.
  class Scope {
   public:
    /// `name` is a string, or a function that returns one and is called only while tracing.
    template <typename Name>
    Scope(Kind kind, const Name& name) : line_(of_this_thread()), span_{kind} {
      if (line_.tracing_ || kind == Kind::Waiting) span_.start = Clock::now();
      if (!line_.tracing_) return;
      if constexpr (std::is_invocable_v<Name>) {
        span_.name = name();
      } else {
        span_.name = name;
      }
      if (line_.mirror_) copy_ = line_.mirror_(kind, span_.name);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (span_.start == Clock::time_point()) return;
      span_.end = Clock::now();
      if (span_.kind == Kind::Waiting) line_.waited_ += span_.end - span_.start;
      if (line_.tracing_) line_.spans_.push_back(std::move(span_));
    }

   private:
    Timeline& line_;
    Span span_;
    std::shared_ptr<void> copy_;
  };

  /// Returns the calling thread's timeline, which lives as long as the thread.
  static Timeline& of_this_thread() {
    thread_local Timeline line;
    return line;
  }

  /// The total time that the thread has spent waiting for other ranks.
  Clock::duration waited() const { return waited_; }

  /// Keeps every span from now until `stop_tracing`.
  void start_tracing() { tracing_ = true; }
  /// While the thread traces, each span is also given to `mirror`. `GpuTimeline` sets one.
  void set_mirror(Mirror mirror) { mirror_ = std::move(mirror); }
  /// Returns the spans since `start_tracing`, in the order in which they ended.
  std::vector<Span> stop_tracing() {
    tracing_ = false;
    return std::exchange(spans_, {});
  }

 private:
  bool tracing_ = false;
  Clock::duration waited_{};
  std::vector<Span> spans_;
  Mirror mirror_;
};

}  // namespace braid
