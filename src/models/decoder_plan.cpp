#include <braid/models/decoder.h>
#include <braid/models/expert_plan.h>
#include <braid/models/experts.h>

#include <fmt/format.h>

namespace braid {
namespace {

void add_dense_mlp(const Family& family, const std::string& mlp, Distribution output, Plan& plan) {
  plan.emplace_back(fmt::format("{}.{}", mlp, family.names.mlp_up), Colwise());
  plan.emplace_back(fmt::format("{}.{}", mlp, family.names.mlp_down), Rowwise{.output = output});
  if (family.has_gated_mlp()) plan.emplace_back(mlp + ".gate_proj", Colwise());
}

void add_mlps(const DecoderConfig& model, Distribution stream, Plan& plan) {
  const std::string_view blocks = model.family.names.blocks;
  if (!model.experts) return add_dense_mlp(model.family, fmt::format("{}.*.mlp", blocks), stream, plan);
  for (int64_t block = 0; block < model.layers; ++block) {
    const std::string mlp = fmt::format("{}.{}.mlp", blocks, block);
    if (!model.is_routed(block)) {
      add_dense_mlp(model.family, mlp, stream, plan);
      continue;
    }
    // Every rank routes all tokens. The routed and the shared experts' terms are added before the ranks sum them.
    plan.emplace_back(mlp + ".experts", TensorParallelExperts());
    if (model.experts->shared_ffn_dim > 0) add_dense_mlp(model.family, mlp + ".shared_experts", kPartial, plan);
    plan.emplace_back(mlp, RedistributeOutput{kPartial, stream});
  }
}

}  // namespace

Plan decoder_plan(const DecoderConfig& config, bool sequence_parallel) {
  const DecoderConfig model = config.resolved();
  const Family::Names& names = model.family.names;
  const Partition queries = query_heads(model.heads, model.kv_heads);
  const Partition keys = key_value_heads(model.heads, model.kv_heads);
  const Distribution stream = sequence_parallel ? sharded_sequence(1) : kReplicated;
  const auto in_block = [&](std::string_view name) { return fmt::format("{}.*.{}", names.blocks, name); };
  const auto in_attention = [&](std::string_view name) {
    return fmt::format("{}.{}", in_block(names.attention), name);
  };
  const auto in_mlp = [&](std::string_view name) { return fmt::format("{}.{}", in_block("mlp"), name); };

  Plan plan = {{in_attention("core_attention.dropout"), ShardedDropout{.dim = 1}},
               {in_attention(names.attention_output), Rowwise{queries, stream}},
               {"lm_head", LossParallel()}};
  // Every rank computes latent attention's narrow vectors, and widens them to its own heads.
  const std::optional<LatentAttention>& latent = model.latent_attention;
  plan.emplace_back(in_attention(latent && latent->query_rank > 0 ? "q_b_proj" : "q_proj"), Colwise{queries});
  plan.emplace_back(in_attention(latent ? "kv_b_proj" : "k_proj"), Colwise{keys});
  if (!latent) plan.emplace_back(in_attention("v_proj"), Colwise{keys});
  add_mlps(model, stream, plan);
  // The norms of single heads and of the branches' outputs need no style: each runs on the rows that its rank has.
  if (model.family.qk_norm == Family::QkNorm::AllHeads) {
    plan.emplace_back(in_attention("q_norm"), ShardedRmsNorm{queries, model.norm_eps});
    plan.emplace_back(in_attention("k_norm"), ShardedRmsNorm{keys, model.norm_eps});
  }
  if (model.family.positions == Family::Positions::Learned) {
    // Positions are added to the whole sequence, so the stream is sharded only after that.
    plan.emplace_back(names.embedding, VocabularyParallel());
    plan.emplace_back(names.positions, RedistributeOutput{kReplicated, stream});
  } else {
    plan.emplace_back(names.embedding, VocabularyParallel{stream});
  }
  if (!sequence_parallel) return plan;

  for (const std::string& norm :
       {in_block(names.attention_norm), in_block(names.mlp_norm), std::string(names.final_norm)}) {
    plan.emplace_back(norm, SequenceParallel{.fixed_length = true});
  }
  for (const std::string& dropout : {in_attention("dropout"), in_mlp("dropout")}) {
    plan.emplace_back(dropout, ShardedDropout{.dim = 1});
  }
  return plan;
}

Plan decoder_expert_plan(const DecoderConfig& config) {
  const DecoderConfig model = config.resolved();
  Plan plan;
  for (int64_t block = 0; block < model.layers; ++block) {
    if (model.is_routed(block))
      plan.emplace_back(fmt::format("{}.{}.mlp.experts", model.family.names.blocks, block), ExpertParallel());
  }
  if (plan.empty())
    throw UsageError("this {} has no routed experts to divide; leave expert parallelism out", model.family.name);
  return plan;
}

}  // namespace braid
