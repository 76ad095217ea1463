#include "report/trace.h"

#include <braid/error.h>

#include "support/choices.h"
#include "support/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

namespace braid::report {
namespace {

std::vector<std::string> categories() { return {"compute", "communication", "waiting"}; }

/// The host's spans, and then each stream's.
template <typename Rank>
auto tracks_of(Rank& rank) {
  std::vector tracks{&rank.spans};
  for (auto& stream : rank.streams) tracks.push_back(&stream);
  return tracks;
}

std::string track_name(size_t track) {
  return track == 0 ? "host" : track == 1 ? "GPU: compute" : fmt::format("GPU: communication {}", track - 1);
}

}  // namespace

void Trace::start_at_zero() {
  std::vector<Span*> spans;
  for (Rank& rank : ranks) {
    for (std::vector<Span>* track : tracks_of(rank)) {
      for (Span& span : *track) spans.push_back(&span);
    }
  }
  if (spans.empty()) return;
  const double first = std::ranges::min(spans, {}, &Span::start)->start;
  // Whole microseconds add exactly, so a span that lies in another still does for a reader that adds its duration.
  for (Span* span : spans)
    *span = {span->kind, span->name, std::round(span->start - first), std::round(span->end - first)};
}

std::string Trace::to_json() const {
  const std::vector<std::string> names = categories();
  nlohmann::json events = nlohmann::json::array();
  nlohmann::json hosts;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto add = [&](size_t track, nlohmann::json event) {
      event["pid"] = rank + 1;  // To Perfetto, 0 is the kernel's idle task.
      event["tid"] = (track * ranks.size()) + rank + 1;
      events.push_back(std::move(event));
    };
    const auto add_name = [&](size_t track, const char* of, const std::string& name) {
      add(track, {{"ph", "M"}, {"name", of}, {"args", {{"name", name}}}});
    };
    hosts.push_back(ranks[rank].host);
    add_name(0, "process_name", fmt::format("rank {} ({})", rank, ranks[rank].host));
    const auto tracks = tracks_of(ranks[rank]);
    for (size_t track = 0; track < tracks.size(); ++track) {
      if (tracks.size() > 1) add_name(track, "thread_name", track_name(track));
      std::vector<Span> spans(tracks[track]->rbegin(), tracks[track]->rend());
      std::ranges::stable_sort(spans, {}, [](const Span& span) { return std::pair(span.start, -span.end); });
      for (const auto& [kind, name, start, end] : spans) {
        add(track, {{"ph", "X"},
                    {"name", name},
                    {"cat", names[static_cast<size_t>(kind)]},
                    {"ts", start},
                    {"dur", end - start}});
      }
    }
  }
  const nlohmann::json whole = {
      {"traceEvents", std::move(events)},
      {"displayTimeUnit", "ms"},
      {"otherData", {{"step", step}, {"schedule", schedule}, {"hosts", hosts}, {"replicas_apart", replicas_apart}}}};
  return whole.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Trace Trace::from_json(std::string_view text, const std::filesystem::path& file) {
  const std::vector<std::string> names = categories();
  try {
    const auto whole = nlohmann::json::parse(text);
    const auto& about = whole.at("otherData");
    Trace trace{detail::whole_number(about.at("step")), about.at("schedule").get<std::string>()};
    trace.replicas_apart = std::max<int64_t>(detail::whole_number(about.value("replicas_apart", nlohmann::json(1))), 1);
    for (const auto& host : about.at("hosts")) trace.ranks.push_back({host.get<std::string>()});
    for (const auto& event : whole.at("traceEvents")) {
      if (event.at("ph") != "X") continue;
      Rank& rank = trace.ranks.at(static_cast<size_t>(detail::whole_number(event.at("pid"))) - 1);
      const size_t track = (static_cast<size_t>(detail::whole_number(event.at("tid"))) - 1) / trace.ranks.size();
      if (track > whole.at("traceEvents").size()) throw Error("the thread {} has no name", event.at("tid").dump());
      rank.streams.resize(std::max(rank.streams.size(), track));
      const auto kind = static_cast<Kind>(detail::choose("category", event.at("cat").get<std::string>(), names));
      const auto start = event.at("ts").get<double>();
      (track == 0 ? rank.spans : rank.streams[track - 1])
          .push_back({kind, event.at("name").get<std::string>(), start, start + event.at("dur").get<double>()});
    }
    // A track's spans are listed as they end, so the inner of two that coincide comes first.
    for (Rank& rank : trace.ranks) {
      for (std::vector<Span>* track : tracks_of(rank)) std::ranges::reverse(*track);
    }
    return trace;
  } catch (const std::exception& error) {
    throw UsageError("'{}' is not one of braid's traces: {}", file.string(), error.what());
  }
}

}  // namespace braid::report
