// A pipeline's schedule as CSV.

#include <braid/schedule/csv.h>
#include <braid/schedule/draw.h>
#include <braid/schedule/passes.h>

#include "tests/fuzz/targets.h"

namespace braid::fuzz {

void parse_schedule(std::string_view input) {
  const schedule::Schedule parsed = schedule::parse_csv(input, "input");
  schedule::to_text(schedule::simulate(parsed), /*width=*/80);
  schedule::to_csv(schedule::compile(parsed));
}

Seeds schedule_seeds() {
  return {"0UNSHARD,0F0,0SEND_F0,0RECV_B0,(0I0;0W0)OVERLAP_F_B\n1RECV_F0,1F0,1B0,1SEND_B0,1REDUCE_GRAD\n",
          "0F0,0F1,,0B0,0B1\r\n,1F0,1B0, 1F1 ,\"1B1\"\r\n", "0F0,3F0,3I0,3W0,0B0\n1F0,2F0,2B0,1I0,1W0\n",
          "0UNSHARD,0F0,0F1,0RESHARD\n1F0,1F1\n"};
}

}  // namespace braid::fuzz
