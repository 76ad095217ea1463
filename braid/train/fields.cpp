#include <braid/schedule/generators.h>
#include <braid/train/fields.h>
#include <braid/train/model.h>

namespace braid::train {
namespace {

Field choice_field(std::string key, std::string* target, std::string fallback, std::vector<std::string> choices,
                   std::string help) {
  return {std::move(key), target, std::move(fallback), std::move(help), {}, std::move(choices)};
}

}  // namespace

std::vector<Field> fields(Config& config) {
  constexpr Field::Range kSize{1, 1 << 24};
  constexpr Field::Range kDegree{1, schedule::kMaxStages};
  constexpr Field::Range kBeta{0, 0.9999999};
  constexpr Field::Range kEpsilon{1e-30, 1};
  auto& [job, model, data, training, optimizer, parallel, checkpoint, given] = config;

  // clang-format off
  return {
    {"job.output", &job.output, "runs/job", "The run's folder"},
    {"job.seed", &job.seed, "0", "Decides the first weights and the order of the data"},
    choice_field("job.device", &job.device, "auto", {"auto", "cpu", "cuda"}, "Where to compute; this release has only cpu"),

    {"model.path", &model.path, "", "A Hugging Face folder, which gives the shape and the weights"},
    choice_field("model.flavour", &model.flavour, "", flavour_names(),
                 "A built-in shape, which the keys below may change"),
    {"model.dim", &model.dim, "", "Width of the model", kSize},
    {"model.layers", &model.layers, "", "Transformer blocks", kDegree},
    {"model.heads", &model.heads, "", "Attention heads", kSize},
    {"model.kv_heads", &model.kv_heads, "", "Key and value heads; heads unless set", kSize},
    {"model.head_dim", &model.head_dim, "", "Width of a head; dim / heads unless set", kSize},
    {"model.ffn", &model.ffn, "", "Width of the feed-forward layer; 3 * dim unless set", kSize},
    {"model.vocabulary", &model.vocabulary, "", "Distinct tokens; 256 unless set", kSize},
    {"model.rope_theta", &model.rope_theta, "", "Base of the rotary embedding; 500000 unless set", {1}},
    {"model.norm_eps", &model.norm_eps, "", "Epsilon of RMSNorm; 1e-5 unless set", kEpsilon},
    {"model.tie_embeddings", &model.tie_embeddings, "", "Whether the head shares the embedding; false unless set"},

    {"data.path", &data.path, "", "Text, or 1-D .npy arrays of tokens: a file, a folder, or a list of them"},
    {"data.shuffle", &data.shuffle, "true", "Whether each epoch takes the samples in an order of its own"},

    {"training.steps", &training.steps, "100", "Optimiser steps", {1, 1e9}},
    {"training.seq_len", &training.seq_len, "256", "Tokens in a sample", kSize},
    {"training.global_batch", &training.global_batch, "16", "Samples in a step, over all ranks", kSize},
    {"training.microbatch", &training.microbatch, "", "The most samples in one forward pass; chosen unless set", kSize},
    {"training.max_norm", &training.max_norm, "1.0", "Clips the whole gradient to this norm; 0 for no clipping"},
    choice_field("training.dtype", &training.dtype, "float32", {"float32", "bfloat16"},
                 "Of the computation; weights and reductions stay float32"),
    choice_field("training.recompute", &training.recompute, "none", {"none", "selective", "full"},
                 "Which activations backward computes again, to save memory"),
    {"training.reproducible", &training.reproducible, "false", "The same bits in every layout; only false in this release"},

    {"optimizer.lr", &optimizer.lr, "8e-4", "AdamW's highest learning rate"},
    {"optimizer.beta1", &optimizer.beta1, "0.9", "Decay of the gradient's mean", kBeta},
    {"optimizer.beta2", &optimizer.beta2, "0.95", "Decay of the gradient's mean square", kBeta},
    {"optimizer.eps", &optimizer.eps, "1e-8", "Added to the root of the mean square", kEpsilon},
    {"optimizer.weight_decay", &optimizer.weight_decay, "0.1", "On parameters of two or more dimensions"},
    {"optimizer.warmup_steps", &optimizer.warmup_steps, "0", "Steps over which the learning rate rises"},
    choice_field("optimizer.decay", &optimizer.decay, "constant", {"constant", "linear", "cosine", "sqrt"},
                 "How the learning rate falls after warm-up"),
    {"optimizer.min_lr_factor", &optimizer.min_lr_factor, "0", "The share of lr that decay falls towards", {0, 1}},

    {"parallel.pp", &parallel.pp, "1", "Pipeline ranks", kDegree},
    {"parallel.dp_replicate", &parallel.dp_replicate, "1", "Copies of the model state (DDP)", kDegree},
    {"parallel.dp_shard", &parallel.dp_shard, "1", "Shards of each copy (FSDP; HSDP with dp_replicate)", kDegree},
    {"parallel.tp", &parallel.tp, "1", "Tensor-parallel ranks; only 1 in this release", kDegree},
    choice_field("parallel.schedule", &parallel.schedule, "1F1B", schedule::names(), "The pipeline's schedule"),
    {"parallel.schedule_file", &parallel.schedule_file, "", "A schedule in PyTorch's CSV form, in place of schedule"},
    {"parallel.stages_per_rank", &parallel.stages_per_rank, "", "What the schedule needs (1 or 2) unless set", kDegree},
    {"parallel.split_points", &parallel.split_points, "", "The layers that begin a stage; balanced by cost unless set"},
    choice_field("parallel.split_mode", &parallel.split_mode, "manual", {"manual", "tracer"},
                 "Whether stages come from the list of layers or from a trace of forward"),
    choice_field("parallel.accumulation", &parallel.accumulation, "unsharded", {"unsharded", "sharded", "reduced"},
                 "The form in which gradients add up over a step's microbatches"),
    choice_field("parallel.reshard_after_forward", &parallel.reshard_after_forward, "auto", {"auto", "true", "false"},
                 "Whether a layer frees its gathered weights after each pass"),
    choice_field("parallel.backend", &parallel.backend, "auto", {"auto", "shm", "gloo", "nccl"},
                 "What carries the traffic; this release has no nccl"),
    {"parallel.threads", &parallel.threads, "0", "Threads of a rank; 0 divides the cores among the ranks", {0, 1024}},
    {"parallel.timeout", &parallel.timeout, "300", "Seconds that a rank waits for another", {0.001, 1e6}},

    {"checkpoint.interval", &checkpoint.interval, "0", "Steps between checkpoints; only 0, for none, in this release"},
    {"checkpoint.keep", &checkpoint.keep, "2", "Checkpoints to keep"},
    {"checkpoint.async", &checkpoint.async, "false", "Whether training goes on while a checkpoint is written"},
  };
  // clang-format on
}

}  // namespace braid::train
