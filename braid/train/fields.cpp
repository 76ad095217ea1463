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

// NOLINTNEXTLINE(readability-function-size): one table
std::vector<Field> fields(Config& config) {
  constexpr Field::Range kSize{1, 1 << 24};
  constexpr Field::Range kDegree{1, kLargestDegree};
  constexpr Field::Range kBeta{0, 0.9999999};
  constexpr Field::Range kEpsilon{1e-30, 1};
  auto [job, model, data, validation, training, optimizer, parallel, checkpoint, verify, plan, metrics, trace] =
      std::tie(config.job, config.model, config.data, config.validation, config.training, config.optimizer,
               config.parallel, config.checkpoint, config.verify, config.plan, config.metrics, config.trace);
  // clang-format off
  return {
    {"job.output", &job.output, "runs/job", "The run's folder"},
    {"job.seed", &job.seed, "0", "Decides the first weights and the order of the data"},
    choice_field("job.device", &job.device, "auto", {"auto", "cpu", "cuda"}, "Where to compute; auto takes GPUs if it can"),
    {"job.max_restarts", &job.max_restarts, "0", "How often a job that fails goes on from its last checkpoint", {0, 1e6}},

    {"model.path", &model.path, "", "Shape and weights: a Hugging Face folder or cached name, or a run"},
    choice_field("model.flavour", &model.flavour, "", flavour_names(),
                 "A built-in shape, which the keys below may change"),
    choice_field("model.architecture", &model.architecture, "", architecture_names(),
                 "That of the flavour, or llama, unless set"),
    {"model.dim", &model.dim, "", "Width of the model", kSize},
    {"model.layers", &model.layers, "", "Transformer blocks", kDegree},
    {"model.heads", &model.heads, "", "Attention heads", kSize},
    {"model.kv_heads", &model.kv_heads, "", "Llama's key and value heads; heads unless set", kSize},
    {"model.head_dim", &model.head_dim, "", "Width of Llama's heads; dim / heads unless set", kSize},
    {"model.ffn", &model.ffn, "", "Width of the feed-forward layer; 3 * dim (GPT-2: 4) unless set", kSize},
    {"model.vocabulary", &model.vocabulary, "", "Distinct tokens; 256 unless set", kSize},
    {"model.rope_theta", &model.rope_theta, "", "Base of Llama's rotary embedding; 500000 unless set", {1}},
    choice_field("model.rope_scaling", &model.rope_scaling, "", {"none", "llama3"},
                 "How Llama's rotary embedding is stretched to a longer context; the model's own unless set"),
    {"model.rope_factor", &model.rope_factor, "", "The factor of model.rope_scaling; the model's own, or 8, unless set", {1}},
    {"model.norm_eps", &model.norm_eps, "", "Epsilon of the norms; 1e-5 unless set", kEpsilon},
    {"model.tie_embeddings", &model.tie_embeddings, "", "Whether the head shares the embedding; GPT-2's does"},
    {"model.positions", &model.positions, "", "GPT-2's learned positions; seq_len unless set", kSize},
    {"model.dropout", &model.dropout, "", "GPT-2's dropout, in all three places; 0.1 unless set", {0, 0.999}},

    {"data.path", &data.path, "", "Text, JSON Lines or tokens: files, folders or patterns"},
    {"data.tokenizer", &data.tokenizer, "", "A tokenizer.json; the model's, or else the bytes, unless set"},
    {"data.text_field", &data.text_field, "text", "The field of a line of JSON Lines that holds a document"},
    {"data.prompt_field", &data.prompt_field, "prompt", "That of a prompt, which is not learnt"},
    {"data.completion_field", &data.completion_field, "completion", "That of its completion"},
    {"data.add_bos", &data.add_bos, "false", "Whether the tokenizer's BOS token begins each document, even if the tokenizer does not add it"},
    {"data.shuffle", &data.shuffle, "true", "Whether each epoch takes the samples in an order of its own"},

    {"validation.path", &validation.path, "", "Data to validate on, of the kinds that data.path takes"},
    {"validation.fraction", &validation.fraction, "0", "Or the share at the end of the data to hold out", {0, 0.99}},
    {"validation.interval", &validation.interval, "", "Steps between validations, 100 unless set; the last has one", kSize},
    {"validation.samples", &validation.samples, "", "The most samples that one takes; 256 unless set", {1, 1e9}},

    {"training.steps", &training.steps, "100", "Optimiser steps", {1, 1e9}},
    {"training.seq_len", &training.seq_len, "256", "Tokens in a sample", kSize},
    {"training.global_batch", &training.global_batch, "16", "Samples in a step, over all ranks", kSize},
    {"training.microbatch", &training.microbatch, "", "The most samples in one forward pass; chosen unless set", kSize},
    {"training.max_norm", &training.max_norm, "1.0", "Clips the whole gradient to this norm; 0 for no clipping"},
    choice_field("training.dtype", &training.dtype, "float32", {"float32", "bfloat16"},
                 "Of the computation; weights and reductions stay float32"),
    choice_field("training.recompute", &training.recompute, "none", {"none", "selective", "full"},
                 "Which activations backward computes again, to save memory"),
    {"training.reproducible", &training.reproducible, "false", "Whether every layout gives the same bits"},

    {"optimizer.lr", &optimizer.lr, "8e-4", "AdamW's highest learning rate"},
    {"optimizer.beta1", &optimizer.beta1, "0.9", "Decay of the gradient's mean", kBeta},
    {"optimizer.beta2", &optimizer.beta2, "0.95", "Decay of the gradient's mean square", kBeta},
    {"optimizer.eps", &optimizer.eps, "1e-8", "Added to the root of the mean square", kEpsilon},
    {"optimizer.weight_decay", &optimizer.weight_decay, "0.1", "On parameters of two or more dimensions"},
    {"optimizer.decay_vectors", &optimizer.decay_vectors, "false", "Whether norms and biases have weight decay too"},
    {"optimizer.warmup_steps", &optimizer.warmup_steps, "0", "Steps over which the learning rate rises"},
    choice_field("optimizer.decay", &optimizer.decay, "constant", {"constant", "linear", "cosine", "sqrt"},
                 "How the learning rate falls after warm-up"),
    {"optimizer.decay_steps", &optimizer.decay_steps, "", "The last steps, over which it falls; all after warm-up unless set", {1, 1e9}},
    {"optimizer.decay_end", &optimizer.decay_end, "", "The last of those; training.steps unless set", {1, 1e9}},
    {"optimizer.min_lr_factor", &optimizer.min_lr_factor, "0", "The share of lr that decay falls towards", {0, 1}},

    {"parallel.pp", &parallel.pp, "1", "Pipeline ranks", kDegree},
    {"parallel.dp_replicate", &parallel.dp_replicate, "1", "Copies of the model state (DDP)", kDegree},
    {"parallel.dp_shard", &parallel.dp_shard, "1", "Shards of each copy (FSDP; HSDP with dp_replicate)", kDegree},
    {"parallel.tp", &parallel.tp, "1", "Tensor-parallel ranks", kDegree},
    {"parallel.auto", &parallel.auto_ranks, "0", "Above 0, takes the layout that a plan finds best for so many ranks", {0, 1 << 20}},
    {"parallel.sequence_parallel", &parallel.sequence_parallel, "true", "Whether tp also divides norms and residuals"},
    choice_field("parallel.schedule", &parallel.schedule, "1F1B", schedule::names(), "The pipeline's schedule"),
    {"parallel.schedule_file", &parallel.schedule_file, "", "A schedule in PyTorch's CSV form, in place of schedule"},
    {"parallel.stages_per_rank", &parallel.stages_per_rank, "", "What the schedule needs (1 or 2) unless set", kDegree},
    {"parallel.split_points", &parallel.split_points, "", "The layers that begin a stage; balanced by cost unless set"},
    choice_field("parallel.split_mode", &parallel.split_mode, "manual", {"manual", "tracer"},
                 "Whether stages come from the list of layers or from a trace of forward"),
    choice_field("parallel.accumulation", &parallel.accumulation, "auto", {"auto", "unsharded", "sharded", "reduced"},
                 "The form in which gradients add up over microbatches; auto is sharded without a pipeline"),
    choice_field("parallel.reshard_after_forward", &parallel.reshard_after_forward, "auto", {"auto", "true", "false"},
                 "Whether a layer frees its gathered weights after each pass; auto is true without a pipeline"),
    choice_field("parallel.backend", &parallel.backend, "auto", {"auto", "shm", "gloo", "nccl"},
                 "What carries the traffic"),
    {"parallel.interface", &parallel.interface, "", "The network interface between hosts; that towards rank 0 unless set"},
    {"parallel.threads", &parallel.threads, "0", "Threads of a rank; 0 divides the cores among the ranks", {0, 1024}},
    {"parallel.timeout", &parallel.timeout, "300", "Seconds that a rank waits for another", {0.001, 1e6}},

    {"checkpoint.interval", &checkpoint.interval, "0", "Steps between checkpoints; 0 for none"},
    {"checkpoint.keep", &checkpoint.keep, "2", "The newest so many are kept; 0 for all"},
    {"checkpoint.async", &checkpoint.async, "false", "Whether training goes on while a checkpoint is written"},

    {"metrics.tensorboard", &metrics.tensorboard, "true", "Whether to write TensorBoard's event files"},
    {"trace.steps", &trace.steps, "", "Steps to trace for Perfetto; the third of each start unless set, up to 64 ranks", {1, 1e9}},
    {"trace.interval", &trace.interval, "0", "Steps between further traces; 0 for none"},
    {"plan.memory", &plan.memory, "", "The most that a planned rank may take, as in 16GB; what it has unless set"},
    {"plan.hardware", &plan.hardware, "", "A hardware file to plan for; this machine is measured unless set"},
    {"plan.count", &plan.count, "8", "How many layouts `braid plan` shows", {1, 1000}},
    {"verify.steps", &verify.steps, "3", "The steps that `braid verify` compares", {1, 1e9}},
    {"verify.tolerance", &verify.tolerance, "", "The relative error that it allows; 1e-4, or 0.1 in bfloat16", kEpsilon},
  };
  // clang-format on
}

}  // namespace braid::train
