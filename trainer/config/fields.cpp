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

Field or_auto(bool* is_auto, Field field) {
  field.is_auto = is_auto;
  return field;
}

Field by_content(Field field) {
  field.on_resume = OnResume::ByContent;
  return field;
}

// clang-format off
std::vector<Field> job_fields(decltype(Config::job)& job) {
  return {
    may_change({"job.output", &job.output, "runs/job",
        "The folder that holds the run's checkpoints, metrics and tokens"}),
    may_change({"job.branch_from", &job.branch_from, "",
        "A checkpoint of another run, which a new run continues with its optimiser's state and its place in the data, as for a cool-down"}),
    {"job.seed", &job.seed, "0",
        "The seed for the initial weights, the order of the data, and dropout"},
    may_change(choice_field("job.device", &job.device, "auto", {"auto", "cpu", "cuda"},
        "The device to compute on; auto uses GPUs if there are any")),
    may_change({"job.max_restarts", &job.max_restarts, "0",
        "The most times that a failed job restarts from its last checkpoint", {0, 1e6}}),
    may_change({"job.allow_changes", &job.allow_changes, "false",
        "Whether a resumed run may use other data, or other settings that change its numbers"}),
  };
}

std::vector<Field> model_fields(decltype(Config::model)& model, const ModelChoices& models) {
  return {
    by_content({"model.path", &model.path, "",
        "The model to start from, with its shape and weights: a Hugging Face folder, a name on the Hugging Face hub, or a run's folder"}),
    by_content({"model.revision", &model.revision, "",
        "The branch, tag or commit of a model.path that is a name on the hub. Default: main"}),
    by_content({"model.config", &model.config, "",
        "A Hugging Face config.json, or its folder, whose model is trained from scratch"}),
    by_content(choice_field("model.flavour", &model.flavour, "", models.flavours,
        "A built-in model shape, whose values replace the defaults of the other model keys")),
    by_content(choice_field("model.architecture", &model.architecture, "", models.architectures,
        "The model family. Default: the family of model.flavour, or else llama")),
    by_content({"model.dim", &model.dim, "",
        "The model's hidden size", kSize}),
    by_content({"model.layers", &model.layers, "",
        "The number of transformer blocks", kDegree}),
    by_content({"model.heads", &model.heads, "",
        "The number of attention heads", kSize}),
    by_content({"model.kv_heads", &model.kv_heads, "",
        "The number of key and value heads, except for GPT-2 and DeepSeek-V3. Default: model.heads", kSize}),
    by_content({"model.head_dim", &model.head_dim, "",
        "The size of each attention head, except for GPT-2 and OLMoE; in DeepSeek-V3, of each query and key head. Default: model.dim / model.heads, or 1.5 times that for DeepSeek-V3", kSize}),
    by_content({"model.ffn", &model.ffn, "",
        "The hidden size of the feed-forward layer. Default: 3 * model.dim, or 4 * model.dim for GPT-2", kSize}),
    by_content({"model.experts", &model.experts, "",
        "The number of routed experts in a layer of Mixtral, Qwen3-MoE, OLMoE or DeepSeek-V3. Default: 8", {1, 1 << 16}}),
    by_content({"model.active_experts", &model.active_experts, "",
        "The number of routed experts that each token goes to. Default: 2", {1, 1 << 16}}),
    by_content({"model.expert_ffn", &model.expert_ffn, "",
        "The hidden size of one expert. Default: model.ffn for Mixtral and OLMoE, and model.ffn / model.active_experts for Qwen3-MoE and DeepSeek-V3", kSize}),
    by_content({"model.shared_experts", &model.shared_experts, "",
        "The number of experts that every token goes to besides its routed ones, for DeepSeek-V3. Default: 1", {0, 1 << 16}}),
    by_content({"model.dense_layers", &model.dense_layers, "",
        "The number of first layers that have a feed-forward layer of size model.ffn in place of experts. Default: 0 for Qwen3-MoE, and 1 for DeepSeek-V3", {0, kLargestDegree}}),
    by_content({"model.expert_groups", &model.expert_groups, "",
        "The number of equal groups into which DeepSeek-V3's router divides the experts. Default: 1", {1, 1 << 16}}),
    by_content({"model.active_groups", &model.active_groups, "",
        "The number of those groups within which a token chooses its experts. Default: half of model.expert_groups, rounded up", {1, 1 << 16}}),
    by_content({"model.query_rank", &model.query_rank, "",
        "The size of the latent vector from which DeepSeek-V3 projects the queries; 0 projects them from the hidden state. Default: 0", {0, 1 << 24}}),
    by_content({"model.kv_rank", &model.kv_rank, "",
        "The size of the latent vector from which DeepSeek-V3 projects the keys and values. Default: model.dim / 4", kSize}),
    by_content({"model.rope_dim", &model.rope_dim, "",
        "The number of elements of a query or key head that DeepSeek-V3's RoPE rotates. Default: a third of model.head_dim", {2, 1 << 24}}),
    by_content({"model.value_dim", &model.value_dim, "",
        "The size of each value head of DeepSeek-V3. Default: model.head_dim - model.rope_dim", kSize}),
    by_content({"model.vocabulary", &model.vocabulary, "",
        "The number of tokens in the vocabulary. With model.path, a larger number than the model's adds rows for new tokens. Default: the model's own number, or else 256", kSize}),
    by_content({"model.sliding_window", &model.sliding_window, "",
        "The number of positions that a token sees in the family's sliding layers; 0 gives every layer full attention. Default: the family's default in transformers", {0, 1 << 24}}),
    by_content({"model.rope_theta", &model.rope_theta, "",
        "The base of the rotary embedding (RoPE). Default: the model's own base, or else 500000", {1}}),
    by_content(choice_field("model.rope_scaling", &model.rope_scaling, "", {"none", "linear", "llama3", "yarn"},
        "The method that stretches RoPE to a longer context. Default: the model's own method")),
    by_content({"model.rope_factor", &model.rope_factor, "",
        "The factor by which model.rope_scaling stretches RoPE. Default: the model's own factor, or else 8", {1}}),
    by_content({"model.norm_eps", &model.norm_eps, "",
        "The epsilon of the normalisation layers. Default: 1e-5", kEpsilon}),
    by_content({"model.tie_embeddings", &model.tie_embeddings, "",
        "Whether the output head shares its weight with the token embedding. Default: true for Gemma, SmolLM3 and GPT-2, and otherwise as model.flavour has it, or else false"}),
    by_content({"model.positions", &model.positions, "",
        "The number of learned position embeddings, for GPT-2. Default: training.seq_len", kSize}),
    by_content({"model.dropout", &model.dropout, "",
        "The probability of each dropout that the family has: in attention, on residuals in Phi-3 and GPT-2, and on embeddings in GPT-2. Default: the model's own probabilities, or else 0.1 for GPT-2 and 0 for the others", {0, 0.999}}),
    by_content({"model.balance_loss", &model.balance_loss, "",
        "The coefficient of the routers' balance loss, like router_aux_loss_coef. Default: the model's own coefficient, or else 0.001, or 0.01 for OLMoE and 0 for DeepSeek-V3", {0, 1e6}}),
    {"model.bias_update_rate", &model.bias_update_rate, "",
        "The amount by which each step moves the bias of DeepSeek-V3's routers towards even loads; 0 leaves the bias as it is. Default: 0.001, or 0 with LoRA", {0, 1}},
  };
}

std::vector<Field> data_fields(decltype(Config::data)& data) {
  return {
    by_content({"data.path", &data.path, "",
        "The training data: files, folders or patterns of text, tokens, or records in JSON, Parquet, Arrow, CSV or TSV"}),
    by_content({"data.weights", &data.weights, "",
        "One number for each entry of data.path: its share of the samples, relative to the others. Default: all data is one corpus, so each entry's share is its size"}),
    by_content({"data.tokenizer", &data.tokenizer, "",
        "The tokenizer: a tokenizer.json, its folder, or a model's name on the Hugging Face hub. Default: the model's tokenizer, or the one recorded in the token files, or else one token for each byte"}),
    by_content({"data.text_field", &data.text_field, "",
        "The field of a record that holds a document. Default: text"}),
    by_content({"data.prompt_field", &data.prompt_field, "",
        "The field of a record that holds the prompt, which is not trained on. Default: prompt"}),
    by_content({"data.completion_field", &data.completion_field, "",
        "The field of a record that holds the completion, which is trained on. Default: completion"}),
    by_content({"data.add_bos", &data.add_bos, "false",
        "Whether each document begins with the tokenizer's BOS token, even if the tokenizer does not add one"}),
    by_content({"data.chat_template", &data.chat_template, "",
        "The Jinja template that renders chats: a file that holds it, a tokenizer_config.json, a model's folder, or a model's name on the Hugging Face hub. Default: the tokenizer's own template"}),
    by_content(choice_field("data.packing", &data.packing, "", {"stream", "records"},
        "How tokens become samples: stream cuts them anywhere, and records packs whole records, each of which attends only to itself. Default: records for chats and for prompts with completions, and stream for text")),
    {"data.document_mask", &data.document_mask, "false",
        "Whether, with data.packing = stream, each document has its own positions and attends only to itself"},
    {"data.shuffle", &data.shuffle, "true",
        "Whether the samples are shuffled anew for each epoch"},
  };
}

std::vector<Field> lora_fields(decltype(Config::lora)& lora) {
  return {
    {"lora.rank", &lora.rank, "0",
        "The rank of the LoRA adapters, which are trained while the model's own weights are frozen; 0 trains all weights", {0, 1 << 16}},
    {"lora.alpha", &lora.alpha, "",
        "LoRA's alpha: an adapter's output is scaled by lora.alpha / lora.rank. Default: 2 * lora.rank", {1e-30}},
    {"lora.targets", &lora.targets, "",
        "The projections that get adapters, by their names in transformers, such as q_proj. Default: every projection in the blocks"},
    {"lora.dropout", &lora.dropout, "0",
        "The probability of dropout on the input of each adapter", {0, 0.999}},
  };
}

std::vector<Field> validation_fields(decltype(Config::validation)& validation) {
  return {
    may_change({"validation.path", &validation.path, "",
        "The validation data, in any form that data.path takes. These files are left out of the training data"}),
    may_change({"validation.sets", &validation.sets, "",
        "Further validation data, as a table of names and paths, such as validation.sets.code = \"code.jsonl\". Each set gets its own loss"}),
    may_change({"validation.fraction", &validation.fraction, "0",
        "The fraction at the end of each file of data.path that is held out for validation, instead of validation.path", {0, 0.99}}),
    may_change({"validation.interval", &validation.interval, "",
        "The number of steps between validations; the last step is always validated too. Default: 100", kSize}),
    may_change({"validation.samples", &validation.samples, "",
        "The most samples that one validation uses of each set. Default: 256", kSteps}),
  };
}

std::vector<Field> training_fields(decltype(Config::training)& training) {
  return {
    may_change({"training.steps", &training.steps, "100",
        "The number of optimiser steps in the run", kSteps}),
    may_change({"training.epochs", &training.epochs, "",
        "The number of passes over the data, instead of training.steps; it may be a fraction", {1e-6, 1e6}}),
    {"training.seq_len", &training.seq_len, "256",
        "The number of tokens in a sample", kSize},
    {"training.global_batch", &training.global_batch, "16",
        "The number of samples in a step, over all ranks", kSize},
    may_change({"training.microbatch", &training.microbatch, "",
        "The most samples in one forward pass of one rank. Default: about 1024 tokens' worth on the CPU, and 8192 or more on a GPU, lowered to fit its free memory; fewer if a pipeline or reproducible mode needs more microbatches", kSize}),
    {"training.max_norm", &training.max_norm, "1.0",
        "The global norm to which the gradients are clipped; 0 turns clipping off"},
    {"training.z_loss", &training.z_loss, "0",
        "The coefficient of z-loss, the mean of logsumexp(logits) squared, which keeps the logits from growing; 1e-4 is usual", {0, 1e6}},
    {"training.skip_bad_steps", &training.skip_bad_steps, "false",
        "Whether a step makes no update if its loss or gradient is not finite, or if its gradient is a spike. Otherwise a step that is not finite ends the job"},
    {"training.spike_factor", &training.spike_factor, "10",
        "With training.skip_bad_steps, a gradient is a spike if its norm is above this many times the median of the last 32 steps; 0 skips no spikes"},
    choice_field("training.dtype", &training.dtype, "auto", {"auto", "float32", "bfloat16"},
        "The dtype that forward and backward compute in; weights and gradient reductions stay in float32. auto is bfloat16 on GPUs that have it, float32 elsewhere and in `braid verify`, and the checkpoint's dtype on resume"),
    may_change(choice_field("training.recompute", &training.recompute, "none", {"none", "selective", "full"},
        "The activations that backward recomputes to save memory (activation checkpointing)")),
    {"training.reproducible", &training.reproducible, "false",
        "Whether the run gives bit-identical results in every layout with the same parallel.tp, cp and ep, and the same training.microbatch"},
  };
}

std::vector<Field> optimizer_fields(decltype(Config::optimizer)& optimizer) {
  return {
    choice_field("optimizer.name", &optimizer.name, "adamw", {"adamw", "muon"},
        "The optimiser; muon is Muon for the matrices of the blocks, and AdamW for the other parameters"),
    {"optimizer.lr", &optimizer.lr, "8e-4",
        "The peak learning rate. Muon's updates are scaled to the size of AdamW's, so one rate serves both"},
    {"optimizer.momentum", &optimizer.momentum, "0.95",
        "Muon's momentum", kBeta},
    {"optimizer.beta1", &optimizer.beta1, "0.9",
        "AdamW's decay rate for the running mean of the gradient", kBeta},
    {"optimizer.beta2", &optimizer.beta2, "0.95",
        "AdamW's decay rate for the running mean of the squared gradient", kBeta},
    {"optimizer.eps", &optimizer.eps, "1e-8",
        "The epsilon that AdamW adds to the denominator of its update", kEpsilon},
    {"optimizer.weight_decay", &optimizer.weight_decay, "0.1",
        "The decoupled weight decay, which applies to parameters with two or more dimensions"},
    {"optimizer.decay_vectors", &optimizer.decay_vectors, "false",
        "Whether weight decay also applies to norms and biases"},
    {"optimizer.warmup_steps", &optimizer.warmup_steps, "0",
        "The number of steps over which the learning rate rises linearly to optimizer.lr", {0, 1e9}},
    choice_field("optimizer.decay", &optimizer.decay, "constant", {"constant", "linear", "cosine", "sqrt"},
        "The curve along which the learning rate decays after warm-up"),
    {"optimizer.decay_steps", &optimizer.decay_steps, "",
        "The number of steps over which the learning rate decays. Default: all steps from the end of warm-up to optimizer.decay_end", kSteps},
    {"optimizer.decay_end", &optimizer.decay_end, "",
        "The step at which the learning rate stops decaying. Default: training.steps", kSteps},
    {"optimizer.min_lr_factor", &optimizer.min_lr_factor, "0",
        "The learning rate that the decay ends at, as a fraction of optimizer.lr", {0, 1}},
    may_change({"optimizer.offload", &optimizer.offload, "false",
        "Whether a job on GPUs keeps AdamW's state in the host's memory and computes the update there, which gives the same numbers"}),
  };
}

std::vector<Field> parallel_fields(decltype(Config::parallel)& parallel) {
  return {
    {"parallel.pp", &parallel.pp, "1",
        "The number of pipeline-parallel ranks", kDegree},
    or_auto(&parallel.dp_replicate_is_auto, {"parallel.dp_replicate", &parallel.dp_replicate, "1",
        "The number of data-parallel replicas, each with all weights and optimiser state (DDP); auto takes what is left of the ranks that a launcher has started", kDegree}),
    or_auto(&parallel.dp_shard_is_auto, {"parallel.dp_shard", &parallel.dp_shard, "1",
        "The number of data-parallel ranks that each replica is sharded over (FSDP, or HSDP with parallel.dp_replicate); auto takes what is left of the ranks that a launcher has started", kDegree}),
    {"parallel.cp", &parallel.cp, "1",
        "The number of context-parallel ranks, which divide each sequence. FSDP shards over dp_shard x cp ranks", kDegree},
    {"parallel.tp", &parallel.tp, "1",
        "The number of tensor-parallel ranks", kDegree},
    {"parallel.ep", &parallel.ep, "1",
        "The number of expert-parallel ranks, which divide each block's experts. It divides dp_shard x cp, and adds no ranks", kDegree},
    {"parallel.auto", &parallel.auto_ranks, "0",
        "The number of ranks for which the planner chooses the layout; 0 uses the other parallel keys as they are", {0, 1 << 20}},
    {"parallel.sequence_parallel", &parallel.sequence_parallel, "true",
        "Whether tensor parallelism also shards the norms and the residual stream along the sequence"},
    choice_field("parallel.schedule", &parallel.schedule, "1F1B", schedule::names(),
        "The pipeline schedule"),
    {"parallel.schedule_file", &parallel.schedule_file, "",
        "A file with a pipeline schedule in PyTorch's CSV format, to use instead of parallel.schedule"},
    {"parallel.stages_per_rank", &parallel.stages_per_rank, "",
        "The number of pipeline stages on each rank. Default: 1 or 2, as the schedule needs", kDegree},
    {"parallel.split_points", &parallel.split_points, "",
        "The names of the layers that begin the pipeline stages after the first. Default: the layers that even out the ranks' work"},
    choice_field("parallel.split_mode", &parallel.split_mode, "manual", {"manual", "tracer"},
        "The source of the pipeline stages: manual cuts the model's list of layers, and tracer cuts a trace of its forward pass"),
    choice_field("parallel.accumulation", &parallel.accumulation, "auto", {"auto", "unsharded", "sharded", "reduced"},
        "The form in which FSDP accumulates gradients over microbatches; auto is sharded without a pipeline, and unsharded with one"),
    choice_field("parallel.reshard_after_forward", &parallel.reshard_after_forward, "auto", {"auto", "true", "false"},
        "Whether FSDP frees a layer's gathered weights after each pass; auto is true without a pipeline, and false with one"),
    choice_field("parallel.backend", &parallel.backend, "auto", {"auto", "shm", "gloo", "nccl"},
        "The communication backend"),
    {"parallel.interface", &parallel.interface, "",
        "The network interface for traffic between hosts, or several with commas. Default: the interface that leads to rank 0"},
    {"parallel.threads", &parallel.threads, "0",
        "The number of intra-op threads of each rank; 0 divides the cores among the ranks", {0, 1024}},
    {"parallel.timeout", &parallel.timeout, "300",
        "The number of seconds that a rank waits for another before the job fails", {0.001, 1e6}},
  };
}

/// The keys of what a job writes, and of the commands that do not train.
std::vector<Field> output_fields(Config& config) {
  auto [checkpoint, metrics, trace, plan, verify] =
      std::tie(config.checkpoint, config.metrics, config.trace, config.plan, config.verify);
  return {
    {"checkpoint.interval", &checkpoint.interval, "",
        "The number of steps between checkpoints; 0 saves none. Default: a save every 30 minutes and after the last step"},
    {"checkpoint.minutes", &checkpoint.minutes, "",
        "The number of minutes between checkpoints. Default: 30, unless checkpoint.interval is set", {1e-6, 1e9}},
    {"checkpoint.keep", &checkpoint.keep, "2",
        "The number of newest checkpoints to keep; 0 keeps all. A resumed run that was given a higher number keeps that many"},
    {"checkpoint.async", &checkpoint.async, "false",
        "Whether training continues while a checkpoint is written"},
    {"metrics.tensorboard", &metrics.tensorboard, "true",
        "Whether the run writes TensorBoard event files"},
    {"metrics.peak_tflops", &metrics.peak_tflops, "",
        "The peak TFLOP/s of one GPU, or of one rank on the CPU, from which the MFU is computed. Default: the data sheet's dense figure for a GPU that braid knows", {1e-6, 1e9}},
    {"metrics.expert_load_interval", &metrics.expert_load_interval, "",
        "The number of steps between records of each expert's load; 0 records none. Default: the routed experts of all layers divided by 256, rounded up", {0, 1e9}},
    {"trace.steps", &trace.steps, "",
        "The steps to trace for Perfetto. Default: the third step after each start, in jobs of up to 64 ranks", kSteps},
    {"trace.interval", &trace.interval, "0",
        "The number of steps between further traces; 0 takes none"},
    {"plan.memory", &plan.memory, "",
        "The most memory that the planner may give a rank, such as 16GB. Default: all the memory that a rank has"},
    {"plan.hardware", &plan.hardware, "",
        "A file that describes the hardware to plan for. Default: the planner measures this machine"},
    {"plan.count", &plan.count, "8",
        "The number of layouts that `braid plan` shows", {1, 1000}},
    {"evaluate.checkpoint", &config.evaluate.checkpoint, "",
        "The checkpoint that `braid evaluate` validates. Default: the newest in job.output, unless there is none or the command line gives model.path"},
    {"verify.steps", &verify.steps, "3",
        "The number of steps that `braid verify` compares", kSteps},
    {"verify.tolerance", &verify.tolerance, "",
        "The largest relative error that `braid verify` accepts. Default: 1e-4, or 0.1 in bfloat16", kEpsilon},
  };
}
// clang-format on

}  // namespace

std::vector<Field> fields(Config& config, const ModelChoices& models) {
  std::vector<Field> table;
  for (const auto& section :
       {job_fields(config.job), model_fields(config.model, models), data_fields(config.data), lora_fields(config.lora),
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
