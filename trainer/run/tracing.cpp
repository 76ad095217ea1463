#include "run/tracing.h"

#include <braid/comm/control.h>
#include <braid/schedule/csv.h>

#include "support/network.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::train {
namespace {

double microseconds(Timeline::Clock::time_point time) {
  return std::chrono::duration<double, std::micro>(time.time_since_epoch()).count();
}

/// How far this rank's clock is ahead of rank 0's. In each barrier there is a moment at which both are inside it, which
/// bounds that. Where the bounds allow it, the two are taken to be one clock, as they are on one host.
double clock_offset(const Group& world) {
  constexpr int kRounds = 8;
  const at::Tensor own = at::empty({kRounds, 2}, at::kDouble);
  auto times = own.accessor<double, 2>();
  for (int round = 0; round < kRounds; ++round) {
    times[round][0] = microseconds(Timeline::Clock::now());
    world.barrier().wait();
    times[round][1] = microseconds(Timeline::Clock::now());
  }
  const at::Tensor first = own.clone();
  world.broadcast(first, 0).wait();
  const auto least = (own.select(1, 0) - first.select(1, 1)).max().item<double>();
  const auto most = (own.select(1, 1) - first.select(1, 0)).min().item<double>();
  return least <= 0 && most >= 0 ? 0 : (least + most) / 2;
}

}  // namespace

bool is_traced(const Config& config, int64_t step, int64_t first_step) {
  constexpr int64_t kMostRanksUnasked = 64;
  if (config.trace.interval > 0 && step % config.trace.interval == 0) return true;
  if (config.given.contains("trace.steps")) return std::ranges::count(config.trace.steps, step) > 0;
  return config.ranks() <= kMostRanksUnasked && step == std::min(first_step + 2, config.training.steps);
}

StepTracer::StepTracer(Group world) : world_(std::move(world)) {
  Timeline::of_this_thread().start_tracing();
  if (!world_.device().is_cpu()) gpu_.emplace(world_.device());
}

report::Trace StepTracer::collect(const Job& job, int64_t step) {
  const GpuTimeline::Spans of_host = Timeline::of_this_thread().stop_tracing();
  const auto of_streams = gpu_ ? gpu_->stop() : std::vector<GpuTimeline::Spans>();
  const double offset = clock_offset(world_);
  const auto on_shared_clock = [&](const GpuTimeline::Spans& spans) {
    std::vector<report::Trace::Span> shifted;
    for (const auto& [kind, name, start, end] : spans)
      shifted.push_back({kind, name, microseconds(start) - offset, microseconds(end) - offset});
    return shifted;
  };
  report::Trace own{.ranks = {{detail::host_name(), on_shared_clock(of_host)}}};
  std::ranges::transform(of_streams, std::back_inserter(own.ranks[0].streams), on_shared_clock);
  report::Trace trace{.step = step, .schedule = schedule::to_csv(job.layout.schedule)};
  if (job.layout.keeps_replicas_apart) trace.replicas_apart = job.layout.degrees.replicas();
  for (const std::string& text : gather_text(world_, own.to_json())) {
    trace.ranks.push_back(std::move(report::Trace::from_json(text, "a trace").ranks.at(0)));
  }
  trace.start_at_zero();
  return trace;
}

}  // namespace braid::train
