// The metrics and the traces in a run's folder, of which `braid report` makes a page.

#include "report/page.h"
#include "tests/fuzz/parts.h"
#include "tests/fuzz/targets.h"

namespace braid::fuzz {

void parse_run(std::string_view input) { report::page({report::Run(write_parts(split_parts(input)))}); }

Seeds run_seeds() {
  using Kind = report::Trace::Kind;
  const report::Trace trace{
      .step = 2,
      .schedule = "0F0,0B0\n1F0,1I0,1W0\n",
      .ranks = {{"a", {{Kind::Waiting, "recv", 2, 3}, {Kind::Compute, "0F0", 0, 9}}},
                {.host = "b", .streams = {{{Kind::Compute, "1I0", 1, 5}}, {{Kind::Communication, "send", 2, 4}}}}}};
  return {join_parts({{report::kMetricsFile, R"({"step": 1, "loss": 5.5, "lr": 1e-3, "grad_norm": null}
{"note": "a"}
{"step": 2, "loss": 4, "mfu": 0.5, "expert_load": {"a": [3, 0, 9], "b": [1]}}
{"step": 3, "lo)"},
                      {report::kSummaryFile, "<a>\xC3\xA9"},
                      {report::kSettingsFile, "a = 1"}}),
          join_parts({{report::kMetricsFile, ""}, {"traces/step-2.json", trace.to_json()}})};
}

}  // namespace braid::fuzz
