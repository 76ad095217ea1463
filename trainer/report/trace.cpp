#include "report/trace.h"

#include <braid/error.h>

#include "support/choices.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

namespace braid::report {
namespace {

std::vector<std::string> categories() { return {"compute", "communication", "waiting"}; }

}  // namespace

void Trace::start_at_zero() {
  double first = INFINITY;
  for (const Rank& rank : ranks) {
    for (const Span& span : rank.spans) first = std::min(first, span.start);
  }
  for (Rank& rank : ranks) {
    // Whole microseconds add exactly, so a span that lies in another still does for a reader that adds its duration.
    for (Span& span : rank.spans)
      span = {span.kind, span.name, std::round(span.start - first), std::round(span.end - first)};
  }
}

std::string Trace::to_json() const {
  const std::vector<std::string> names = categories();
  nlohmann::json events = nlohmann::json::array();
  nlohmann::json hosts;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto add = [&](nlohmann::json event) {
      event["pid"] = event["tid"] = rank + 1;  // To Perfetto, 0 is the kernel's idle task.
      events.push_back(std::move(event));
    };
    hosts.push_back(ranks[rank].host);
    add({{"ph", "M"},
         {"name", "process_name"},
         {"args", {{"name", fmt::format("rank {} ({})", rank, ranks[rank].host)}}}});
    std::vector<Span> spans(ranks[rank].spans.rbegin(), ranks[rank].spans.rend());
    std::ranges::stable_sort(spans, {}, [](const Span& span) { return std::pair(span.start, -span.end); });
    for (const auto& [kind, name, start, end] : spans) {
      add({{"ph", "X"},
           {"name", name},
           {"cat", names[static_cast<size_t>(kind)]},
           {"ts", start},
           {"dur", end - start}});
    }
  }
  const nlohmann::json whole = {{"traceEvents", std::move(events)},
                                {"displayTimeUnit", "ms"},
                                {"otherData", {{"step", step}, {"schedule", schedule}, {"hosts", hosts}}}};
  return whole.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Trace Trace::from_json(std::string_view text, const std::filesystem::path& file) {
  const std::vector<std::string> names = categories();
  try {
    const auto whole = nlohmann::json::parse(text);
    const auto& about = whole.at("otherData");
    Trace trace{about.at("step").get<int64_t>(), about.at("schedule").get<std::string>()};
    for (const auto& host : about.at("hosts")) trace.ranks.push_back({host.get<std::string>()});
    for (const auto& event : whole.at("traceEvents")) {
      if (event.at("ph") != "X") continue;
      const auto kind = static_cast<Kind>(detail::choose("category", event.at("cat").get<std::string>(), names));
      const auto start = event.at("ts").get<double>();
      trace.ranks.at(event.at("pid").get<size_t>() - 1)
          .spans.push_back({kind, event.at("name").get<std::string>(), start, start + event.at("dur").get<double>()});
    }
    // A rank's spans are listed as they end, so the inner of two that coincide comes first.
    for (Rank& rank : trace.ranks) std::ranges::reverse(rank.spans);
    return trace;
  } catch (const std::exception& error) {
    throw UsageError("'{}' is not one of braid's traces: {}", file.string(), error.what());
  }
}

}  // namespace braid::report
