#include <braid/comm/types.h>

#include <array>

namespace braid {

std::string_view to_string(Reduce reduce) {
  return std::array{"sum", "mean", "max", "min"}.at(static_cast<size_t>(reduce));
}

std::string_view to_string(Backend backend) {
  return std::array{"auto", "shm", "gloo", "nccl"}.at(static_cast<size_t>(backend));
}

std::string_view to_string(Operation operation) {
  return std::array{"all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "barrier",
                    "send",       "recv",       "gather",         "scatter",   "reduce",     "all_gather_uneven"}
      .at(static_cast<size_t>(operation));
}

}  // namespace braid
