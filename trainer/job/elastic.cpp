#include "job/elastic.h"

#include <braid/error.h>

#include "support/counted.h"
#include "support/place.h"

namespace braid::train {

void resolve_auto_degree(Config& config) {
  auto& keys = config.parallel;
  if (!keys.is_elastic()) return;
  if (keys.dp_replicate_is_auto && keys.dp_shard_is_auto)
    throw UsageError("parallel.dp_replicate and parallel.dp_shard are both auto; give one of them a number");
  const char* key = keys.dp_shard_is_auto ? "parallel.dp_shard" : "parallel.dp_replicate";
  if (keys.auto_ranks > 0) {
    config.overridden.erase(key);  // The planner chooses the degree.
    return;
  }
  if (detail::starter() == detail::Starter::Nobody) {
    config.notices.push_back(
        fmt::format("{} = auto is 1, since no launcher such as torchrun has started the ranks", key));
    return;
  }
  const int64_t ranks = detail::Place::from_environment().size;
  const int64_t each = keys.ranks();
  if (ranks % each != 0) {
    throw UsageError(
        "{} = auto needs a multiple of {} ranks, for {}, but the launcher has started {}; give each host a multiple of "
        "{} ranks, or lower the other degrees",
        key, each, keys.describe(), ranks, each);
  }
  (keys.dp_shard_is_auto ? keys.dp_shard : keys.dp_replicate) = ranks / each;
  if (must_fail_to_continue(config) && detail::variable("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    config.notices.emplace_back(
        "torchrun keeps the store of its first rendezvous, so it hangs if a host joins or rank 0's host is lost; start "
        "torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1");
  }
}

bool must_fail_to_continue(const Config& config) {
  return config.parallel.is_elastic() && detail::starter() == detail::Starter::Torchrun &&
         detail::Place::from_environment().spread == detail::Place::Spread::SeveralHosts;
}

}  // namespace braid::train
