#include "config/torchtitan_keys.h"

#include <algorithm>

namespace braid::train {
namespace torchtitan_table {

using enum TorchtitanKey::Fate;

constexpr TorchtitanKey::Versions kAlways{};
constexpr TorchtitanKey::Versions kIn2024{TorchtitanVersion::May2024, TorchtitanVersion::May2024};
constexpr TorchtitanKey::Versions kUpTo01{TorchtitanVersion::May2024, TorchtitanVersion::V01};
constexpr TorchtitanKey::Versions kIn01{TorchtitanVersion::V01, TorchtitanVersion::V01};
constexpr TorchtitanKey::Versions kFrom01{TorchtitanVersion::V01, TorchtitanVersion::V02};
constexpr TorchtitanKey::Versions kIn02{TorchtitanVersion::V02, TorchtitanVersion::V02};

// A key that has the same name and meaning in braid is not listed. The first row that fits a key counts.
// clang-format off
constexpr TorchtitanKey kKeys[] = {
  {"job.dump_folder", kAlways, Renamed, "job.output"},
  {"debug.seed", kIn02, Renamed, "job.seed"},
  {"training.seed", kFrom01, Alias, "debug.seed"},
  {"model.name", kAlways, Derived},
  {"model.flavor", kAlways, Derived},
  {"debug.moe_force_load_balance", kIn02, Derived},
  {"training.debug_moe_force_load_balance", kIn02, Alias, "debug.moe_force_load_balance"},
  {"model.hf_assets_path", kIn02, Derived},
  {"model.tokenizer_path", kAlways, Derived},
  {"training.dataset_path", kAlways, Renamed, "data.path"},
  {"training.local_batch_size", kFrom01, Derived},
  {"training.batch_size", kIn2024, Alias, "training.local_batch_size"},
  {"training.global_batch_size", kFrom01, Derived},
  {"training.mixed_precision_param", kAlways, Derived},
  {"training.warmup_steps", kIn2024, Alias, "lr_scheduler.warmup_steps"},
  {"lr_scheduler.warmup_steps", kFrom01, Derived},
  {"lr_scheduler.total_steps", kIn02, Derived},
  {"lr_scheduler.decay_ratio", kFrom01, Derived},
  {"lr_scheduler.decay_type", kFrom01, Renamed, "optimizer.decay"},
  {"lr_scheduler.min_lr_factor", kIn02, Renamed, "optimizer.min_lr_factor"},
  {"lr_scheduler.lr_min", kIn01, Alias, "lr_scheduler.min_lr_factor"},
  {"activation_checkpoint.mode", kAlways, Derived},
  {"training.enable_cpu_offload", kFrom01, Renamed, "optimizer.offload"},
  {"metrics.enable_tensorboard", kAlways, Renamed, "metrics.tensorboard"},
  {"profiling.enable_profiling", kAlways, Derived},
  {"profiling.profile_freq", kAlways, Derived},
  {"comm.init_timeout_seconds", kAlways, Derived},
  {"comm.train_timeout_seconds", kAlways, Derived},

  {"parallelism.data_parallel_replicate_degree", kFrom01, Renamed, "parallel.dp_replicate"},
  {"parallelism.data_parallel_shard_degree", kFrom01, Derived},
  {"parallelism.fsdp_reshard_after_forward", kFrom01, Derived},
  {"parallelism.tensor_parallel_degree", kFrom01, Renamed, "parallel.tp"},
  {"parallelism.context_parallel_degree", kFrom01, Renamed, "parallel.cp"},
  {"parallelism.expert_parallel_degree", kIn02, Derived},
  {"parallelism.expert_tensor_parallel_degree", kIn02, Derived},
  {"parallelism.pipeline_parallel_degree", kFrom01, Renamed, "parallel.pp"},
  {"parallelism.pipeline_parallel_schedule", kFrom01, Derived},
  {"parallelism.pipeline_parallel_schedule_csv", kFrom01, Derived},
  {"parallelism.pipeline_parallel_split_points", kFrom01, Derived},
  {"parallelism.pipeline_parallel_microbatch_size", kFrom01, Derived},
  {"training.data_parallel_degree", kIn2024, Alias, "parallelism.data_parallel_shard_degree"},
  {"training.tensor_parallel_degree", kIn2024, Alias, "parallelism.tensor_parallel_degree"},
  {"experimental.pipeline_parallel_degree", kIn2024, Alias, "parallelism.pipeline_parallel_degree"},
  {"experimental.pipeline_parallel_schedule", kIn2024, Alias, "parallelism.pipeline_parallel_schedule"},
  {"experimental.pipeline_parallel_split_points", kIn2024, Alias, "parallelism.pipeline_parallel_split_points"},
  {"experimental.pipeline_parallel_split_mode", kIn2024, Renamed, "parallel.split_mode"},
  {"experimental.pipeline_parallel_microbatches", kIn2024, Derived},

  {"checkpoint.enable", kIn02, Derived},
  {"checkpoint.enable_checkpoint", kUpTo01, Alias, "checkpoint.enable"},
  {"checkpoint.async_mode", kAlways, Derived},
  {"checkpoint.keep_latest_k", kAlways, Renamed, "checkpoint.keep"},
  {"checkpoint.initial_load_path", kFrom01, Derived},
  {"checkpoint.initial_load_in_hf", kIn02, Derived},
  {"validation.enable", kIn02, Derived},
  {"validation.dataset_path", kIn02, Derived},
  {"validation.freq", kIn02, Derived},
  {"validation.steps", kIn02, Derived},
  {"validation.local_batch_size", kIn02, Derived},
  {"validation.seq_len", kIn02, Derived},

  {"job.custom_config_module", kIn02, Only, ""},
  {"model.norm_type", kIn2024, Only, "rmsnorm,fused_rmsnorm"},
  {"model.converters", kFrom01, Only, ""},
  {"optimizer.early_step_in_backward", kFrom01, Only, "false"},
  {"training.mixed_precision_reduce", kAlways, Only, "float32"},
  {"training.fp8_linear", kIn2024, Only, ""},
  {"float8.enable_float8_linear", kUpTo01, Only, "false"},
  {"checkpoint.interval_type", kIn2024, Only, "steps"},
  {"checkpoint.create_seed_checkpoint", kAlways, Only, "false"},
  {"checkpoint.initial_load_model_only", kIn02, Only, "true"},
  {"checkpoint.initial_load_model_weights_only", kIn01, Only, "true"},
  {"checkpoint.initial_load_in_hf_quantized", kIn02, Only, "false"},
  {"checkpoint.load_step", kFrom01, Only, "-1"},
  {"checkpoint.load_only", kIn02, Only, "false"},
  {"checkpoint.exclude_from_loading", kFrom01, Only, ""},
  {"comm.mode", kIn02, Only, "default"},
  {"experimental.custom_import", kFrom01, Only, ""},
  {"experimental.custom_args_module", kFrom01, Only, ""},
  {"fault_tolerance.enable", kFrom01, Only, "false"},
  {"memory_estimation.enable", kIn02, Only, "false"},
  {"memory_estimation.enabled", kIn01, Only, "false"},

  {"job.print_args", kIn01, Dropped, "false"},
  {"job.print_config", kIn02, Dropped, "false"},
  {"job.save_config_file", kIn02, Dropped, ""},
  {"profiling.save_traces_folder", kAlways, Dropped, "profile_traces,profile_trace"},
  {"profiling.profiler_active", kIn02, Dropped, "1"},
  {"profiling.enable_memory_snapshot", kFrom01, Dropped, "false"},
  {"metrics.log_freq", kAlways, Dropped, "1"},
  {"metrics.enable_color_printing", kIn2024, Dropped, "false"},
  {"metrics.save_tb_folder", kAlways, Dropped, "tb"},
  {"metrics.save_for_all_ranks", kFrom01, Dropped, "false"},
  {"metrics.enable_wandb", kFrom01, Dropped, "false"},
  {"model.print_after_conversion", kFrom01, Dropped, "false"},
  {"training.compile", kUpTo01, Dropped, "false"},
  {"compile.enable", kIn02, Dropped, "false"},
  {"training.gc_debug", kFrom01, Dropped, "false"},
  {"training.deterministic", kFrom01, Dropped, "false"},
  {"debug.deterministic", kIn02, Dropped, "false"},
  {"debug.deterministic_warn_only", kIn02, Dropped, "false"},
  {"training.dataloader.", kIn02, Dropped, "false,0"},
  {"validation.dataloader.", kIn02, Dropped, "false,0"},
  {"training.enable_loss_parallel", kIn2024, Dropped, "true"},
  {"parallelism.disable_loss_parallel", kFrom01, Dropped, "false"},
  {"parallelism.enable_async_tensor_parallel", kFrom01, Dropped, "false"},
  {"parallelism.enable_compiled_autograd", kFrom01, Dropped, "false"},
  {"parallelism.module_fqns_per_model_part", kIn02, Dropped, ""},
  {"parallelism.pipeline_parallel_layers_per_stage", kFrom01, Dropped, ""},
  {"parallelism.pipeline_parallel_first_stage_less_layers", kIn02, Dropped, "1"},
  {"parallelism.pipeline_parallel_last_stage_less_layers", kIn02, Dropped, "1"},
  {"parallelism.pipeline_parallel_expert_parallel_overlap", kIn02, Dropped, "false"},
  {"parallelism.context_parallel_load_balancer", kIn02, Dropped, "headtail"},
  {"parallelism.context_parallel_rotate_method", kFrom01, Dropped, "allgather"},
  {"parallelism.expert_parallel_comm_backend", kIn02, Dropped, "standard"},
  {"checkpoint.folder", kAlways, Dropped, "checkpoint,checkpoints"},
  {"checkpoint.export_dtype", kAlways, Dropped, "float32"},
  {"checkpoint.model_weights_only", kIn2024, Dropped, "false"},
  {"checkpoint.last_save_model_weights_only", kIn01, Dropped, "false"},
  {"checkpoint.last_save_model_only", kIn02, Dropped, "false"},
  {"checkpoint.last_save_in_hf", kIn02, Dropped, "false"},
  {"checkpoint.enable_first_step_checkpoint", kIn02, Dropped, "false"},
  {"activation_checkpoint.selective_ac_option", kAlways, Dropped, "op"},
  {"activation_checkpoint.memory_budget", kIn02, Dropped, "0.5"},
  {"activation_checkpoint.early_stop", kIn02, Dropped, "false"},
  {"activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns", kIn02, Dropped, "moe.router.gate,"},
  {"activation_checkpoint.visualize_memory_budget_pareto", kIn02, Dropped, "false"},
  {"activation_checkpoint.preserve_rng_state", kIn02, Dropped, "true"},
  {"activation_checkpoint.debug", kIn02, Dropped, "false"},

  {"job.description", kAlways, NoBearing},
  {"job.use_for_integration_test", kUpTo01, NoBearing},
  {"profiling.profiler_warmup", kIn02, NoBearing},
  {"profiling.save_memory_snapshot_folder", kFrom01, NoBearing},
  {"metrics.disable_color_printing", kFrom01, NoBearing},
  {"optimizer.implementation", kFrom01, NoBearing},
  {"training.dataset", kAlways, NoBearing},
  {"validation.dataset", kIn02, NoBearing},
  {"training.gc_freq", kAlways, NoBearing},
  {"compile.components", kIn02, NoBearing},
  {"compile.backend", kIn02, NoBearing},
  {"checkpoint.enable_ft_dataloader_checkpoints", kIn02, NoBearing},
  {"activation_checkpoint.determinism_check", kIn02, NoBearing},
  {"comm.trace_buf_size", kAlways, NoBearing},
  {"comm.save_traces_folder", kIn02, NoBearing},
  {"comm.save_traces_file_prefix", kIn02, NoBearing},

  // The options of features that are refused above. A switch among them that is on counts as dropped.
  {"float8.", kUpTo01, NoBearing},
  {"mx.", kIn01, NoBearing},
  {"quantize.", kIn02, NoBearing},
  {"fault_tolerance.", kFrom01, NoBearing},
  {"memory_estimation.", kFrom01, NoBearing},
};
// clang-format on

}  // namespace torchtitan_table

std::span<const TorchtitanKey> torchtitan_keys() { return torchtitan_table::kKeys; }

const TorchtitanKey* torchtitan_key(std::string_view key) {
  const auto keys = torchtitan_keys();
  const auto found = std::ranges::find_if(keys, [key](const TorchtitanKey& row) {
    return row.key.ends_with('.') ? key.starts_with(row.key) : key == row.key;
  });
  return found == keys.end() ? nullptr : &*found;
}

}  // namespace braid::train
