#include "config/fields.h"

#include <braid/schedule/generators.h>

#include <algorithm>

namespace braid::train {
namespace {

constexpr Field::Range kSize{1, 1 << 24};
constexpr Field::Range kSteps{1, 1e9};
constexpr Field::Range kDegree{1, kLargestDegree};
constexpr Field::Range kBeta{0, 0.9999999};
constexpr Field::Range kEpsilon{1e-30, 1};

Field choice_field(std::string key, std::string* target, std::string fallback, std::vector<std::string> choices,
                   std::string help) {
  return {std::move(key), target, std::move(fallback), std::move(help), {}, std::move(choices)};
}

Field may_change(Field field) {
  field.on_resume = OnResume::Free;
  return field;
}

Field by_content(Field field) {
  field.on_resume = OnResume::ByContent;
  return field;
}

// clang-format off
std::vector<Field> job_fields(decltype(Config::job)& job) {
  return {
    may_change({"job.output", &job.output, "runs/job", "The run's folder"}),
    {"job.seed", &job.seed, "0", "The seed of the first weights, the order of the data and dropout"},
    may_change(choice_field("job.device", &job.device, "auto", {"auto", "cpu", "cuda"}, "Where to compute; auto takes GPUs if it can")),
    may_change({"job.max_restarts", &job.max_restarts, "0", "How often a job that fails resumes from its last checkpoint", {0, 1e6}}),
    may_change({"job.allow_changes", &job.allow_changes, "false", "Whether a resumed run may take other data, or other settings that change its numbers"}),
  };
}

std::vector<Field> model_fields(decltype(Config::model)& model, const ModelChoices& models) {
  return {
    by_content({"model.path", &model.path, "", "Shape and weights: a Hugging Face folder or cached name, or a run"}),
    by_content(choice_field("model.flavour", &model.flavour, "", models.flavours, "A built-in shape, which the keys below may change")),
    by_content(choice_field("model.architecture", &model.architecture, "", models.architectures,
                            "The kind of model; the flavour's, or llama, unless set")),
    by_content({"model.dim", &model.dim, "", "Width of the model", kSize}),
    by_content({"model.layers", &model.layers, "", "Transformer blocks", kDegree}),
    by_content({"model.heads", &model.heads, "", "Attention heads", kSize}),
    by_content({"model.kv_heads", &model.kv_heads, "", "Llama's key and value heads; heads unless set", kSize}),
    by_content({"model.head_dim", &model.head_dim, "", "Width of Llama's heads; dim / heads unless set", kSize}),
    by_content({"model.ffn", &model.ffn, "", "Width of the feed-forward layer; 3 * dim (GPT-2: 4) unless set", kSize}),
    by_content({"model.vocabulary", &model.vocabulary, "", "Distinct tokens; 256 unless set", kSize}),
    by_content({"model.rope_theta", &model.rope_theta, "", "Base of Llama's rotary embedding; that of model.path, or 500000, unless set", {1}}),
    by_content(choice_field("model.rope_scaling", &model.rope_scaling, "", {"none", "llama3"},
                            "How Llama's rotary embedding is stretched to a longer context; the model's own unless set")),
    by_content({"model.rope_factor", &model.rope_factor, "", "The factor of model.rope_scaling; the model's own, or 8, unless set", {1}}),
    by_content({"model.norm_eps", &model.norm_eps, "", "Epsilon of the norms; 1e-5 unless set", kEpsilon}),
    by_content({"model.tie_embeddings", &model.tie_embeddings, "", "Whether the head shares the embedding; GPT-2's does"}),
    by_content({"model.positions", &model.positions, "", "GPT-2's learned positions; seq_len unless set", kSize}),
    by_content({"model.dropout", &model.dropout, "", "GPT-2's dropout, in all three places; that of model.path, or 0.1, unless set", {0, 0.999}}),
  };
}

std::vector<Field> data_fields(decltype(Config::data)& data) {
  return {
    by_content({"data.path", &data.path, "", "Text, JSON Lines or tokens: files, folders or patterns"}),
    by_content({"data.tokenizer", &data.tokenizer, "", "A tokenizer.json or its folder; the model's, the token files', or else the bytes, unless set"}),
    by_content({"data.text_field", &data.text_field, "", "The field of a JSON Lines record that holds a document; text unless set"}),
    by_content({"data.prompt_field", &data.prompt_field, "", "The field that holds the prompt, which is not trained on; prompt unless set"}),
    by_content({"data.completion_field", &data.completion_field, "", "The field that holds the completion, which is trained on; completion unless set"}),
    by_content({"data.add_bos", &data.add_bos, "false", "Whether the tokenizer's BOS token begins each document, even if the tokenizer does not add it"}),
    {"data.shuffle", &data.shuffle, "true", "Whether each epoch takes the samples in an order of its own"},
  };
}

std::vector<Field> validation_fields(decltype(Config::validation)& validation) {
  return {
    may_change({"validation.path", &validation.path, "", "Data to validate on, of the kinds that data.path takes. It is left out of the training data"}),
    may_change({"validation.fraction", &validation.fraction, "0", "The share at the end of each file of data.path to hold out, in place of validation.path", {0, 0.99}}),
    may_change({"validation.interval", &validation.interval, "", "Steps between validations, 100 unless set; the last step has one too", kSize}),
    may_change({"validation.samples", &validation.samples, "", "The most samples that a validation takes; 256 unless set", kSteps}),
  };
}

std::vector<Field> training_fields(decltype(Config::training)& training) {
  return {
    may_change({"training.steps", &training.steps, "100", "Optimiser steps", kSteps}),
    {"training.seq_len", &training.seq_len, "256", "Tokens in a sample", kSize},
    {"training.global_batch", &training.global_batch, "16", "Samples in a step, over all ranks", kSize},
    may_change({"training.microbatch", &training.microbatch, "", "The most samples in one forward pass; chosen unless set", kSize}),
    {"training.max_norm", &training.max_norm, "1.0", "Clips the whole gradient to this norm; 0 for no clipping"},
    choice_field("training.dtype", &training.dtype, "float32", {"float32", "bfloat16"},
                 "The dtype of the computation; weights and reductions stay float32"),
    may_change(choice_field("training.recompute", &training.recompute, "none", {"none", "selective", "full"},
                            "Which activations backward computes again, to save memory")),
    {"training.reproducible", &training.reproducible, "false", "Whether every layout gives the same bits"},
  };
}

std::vector<Field> optimizer_fields(decltype(Config::optimizer)& optimizer) {
  return {
    {"optimizer.lr", &optimizer.lr, "8e-4", "AdamW's highest learning rate"},
    {"optimizer.beta1", &optimizer.beta1, "0.9", "Decay of the gradient's mean", kBeta},
    {"optimizer.beta2", &optimizer.beta2, "0.95", "Decay of the gradient's mean square", kBeta},
    {"optimizer.eps", &optimizer.eps, "1e-8", "Added to the root of the mean square", kEpsilon},
    {"optimizer.weight_decay", &optimizer.weight_decay, "0.1", "AdamW's weight decay, on parameters of two or more dimensions"},
    {"optimizer.decay_vectors", &optimizer.decay_vectors, "false", "Whether norms and biases have weight decay too"},
    {"optimizer.warmup_steps", &optimizer.warmup_steps, "0", "Steps over which the learning rate rises", {0, 1e9}},
    choice_field("optimizer.decay", &optimizer.decay, "constant", {"constant", "linear", "cosine", "sqrt"},
                 "How the learning rate falls after warm-up"),
    {"optimizer.decay_steps", &optimizer.decay_steps, "", "Steps over which the learning rate falls; all after warm-up unless set", kSteps},
    {"optimizer.decay_end", &optimizer.decay_end, "", "The step at which the learning rate stops falling; training.steps unless set", kSteps},
    {"optimizer.min_lr_factor", &optimizer.min_lr_factor, "0", "The share of optimizer.lr that the decay falls towards", {0, 1}},
  };
}

std::vector<Field> parallel_fields(decltype(Config::parallel)& parallel) {
  return {
    {"parallel.pp", &parallel.pp, "1", "Pipeline ranks", kDegree},
    {"parallel.dp_replicate", &parallel.dp_replicate, "1", "Copies of the model state (DDP)", kDegree},
    {"parallel.dp_shard", &parallel.dp_shard, "1", "Shards of each copy (FSDP; HSDP with dp_replicate)", kDegree},
    {"parallel.tp", &parallel.tp, "1", "Tensor-parallel ranks", kDegree},
    {"parallel.auto", &parallel.auto_ranks, "0", "Above 0, takes the layout that a plan finds best for so many ranks", {0, 1 << 20}},
    {"parallel.sequence_parallel", &parallel.sequence_parallel, "true", "Whether tp also divides norms and residuals"},
    choice_field("parallel.schedule", &parallel.schedule, "1F1B", schedule::names(), "The pipeline's schedule"),
    {"parallel.schedule_file", &parallel.schedule_file, "", "A schedule in PyTorch's CSV form, in place of schedule"},
    {"parallel.stages_per_rank", &parallel.stages_per_rank, "", "Pipeline stages on each rank; what the schedule needs (1 or 2) unless set", kDegree},
    {"parallel.split_points", &parallel.split_points, "", "The layers that begin a stage; balanced by cost unless set"},
    choice_field("parallel.split_mode", &parallel.split_mode, "manual", {"manual", "tracer"},
                 "Whether stages come from the list of layers or from a trace of forward"),
    choice_field("parallel.accumulation", &parallel.accumulation, "auto", {"auto", "unsharded", "sharded", "reduced"},
                 "The form in which gradients add up over microbatches; auto is sharded without a pipeline"),
    choice_field("parallel.reshard_after_forward", &parallel.reshard_after_forward, "auto", {"auto", "true", "false"},
                 "Whether a layer frees its gathered weights after each pass; auto is true without a pipeline"),
    choice_field("parallel.backend", &parallel.backend, "auto", {"auto", "shm", "gloo", "nccl"}, "The backend that carries the traffic"),
    {"parallel.interface", &parallel.interface, "", "The network interface between hosts; the one towards rank 0 unless set"},
    {"parallel.threads", &parallel.threads, "0", "Threads of a rank; 0 divides the cores among the ranks", {0, 1024}},
    {"parallel.timeout", &parallel.timeout, "300", "Seconds that a rank waits for another", {0.001, 1e6}},
  };
}

/// The keys of what a job writes, and of the commands that do not train.
std::vector<Field> output_fields(Config& config) {
  auto [checkpoint, metrics, trace, plan, verify] =
      std::tie(config.checkpoint, config.metrics, config.trace, config.plan, config.verify);
  return {
    {"checkpoint.interval", &checkpoint.interval, "", "Steps between checkpoints; 0 for none. Unless set, a job saves every 30 minutes and after its last step"},
    {"checkpoint.minutes", &checkpoint.minutes, "", "Minutes between checkpoints; 30 unless this key or checkpoint.interval is set", {1e-6, 1e9}},
    {"checkpoint.keep", &checkpoint.keep, "2", "How many of the newest checkpoints are kept; 0 for all. A resumed run keeps a higher number that it had"},
    {"checkpoint.async", &checkpoint.async, "false", "Whether training continues while a checkpoint is written"},
    {"metrics.tensorboard", &metrics.tensorboard, "true", "Whether to write TensorBoard's event files"},
    {"trace.steps", &trace.steps, "", "Steps to trace for Perfetto; the third of each start unless set, up to 64 ranks", kSteps},
    {"trace.interval", &trace.interval, "0", "Steps between further traces; 0 for none"},
    {"plan.memory", &plan.memory, "", "The most memory that a planned rank may take, as in 16GB; what it has unless set"},
    {"plan.hardware", &plan.hardware, "", "A hardware file to plan for; this machine is measured unless set"},
    {"plan.count", &plan.count, "8", "How many layouts `braid plan` shows", {1, 1000}},
    {"verify.steps", &verify.steps, "3", "The steps that `braid verify` compares", kSteps},
    {"verify.tolerance", &verify.tolerance, "", "The relative error that `braid verify` allows; 1e-4, or 0.1 in bfloat16", kEpsilon},
  };
}
// clang-format on

}  // namespace

std::vector<Field> fields(Config& config, const ModelChoices& models) {
  std::vector<Field> table;
  for (const auto& section :
       {job_fields(config.job), model_fields(config.model, models), data_fields(config.data),
        validation_fields(config.validation), training_fields(config.training), optimizer_fields(config.optimizer)}) {
    std::ranges::copy(section, std::back_inserter(table));
  }
  // The layout and the outputs never change the numbers.
  for (const auto& section : {parallel_fields(config.parallel), output_fields(config)}) {
    std::ranges::transform(section, std::back_inserter(table), may_change);
  }
  return table;
}

}  // namespace braid::train
