#include <braid/models/context_plan.h>

#include <fmt/format.h>

namespace braid {

Plan decoder_context_plan(const DecoderConfig& config) {
  const Family::Names& names = config.family.names;
  return {{std::string(names.embedding), ShardSequenceInput()},
          {fmt::format("{}.*.{}.core_attention", names.blocks, names.attention), ContextParallel()}};
}

}  // namespace braid
