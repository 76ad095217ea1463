"""The peer's layouts. Each turns the model into this rank's part, with a function for a batch's gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from bench.workloads import CORES, Job, Setting

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Part:
    module: nn.Module
    # Takes the global batch's inputs and targets, leaves the gradients, and returns this rank's share of the loss.
    backward: Callable[[Tensor, Tensor], float]


def accumulate_gradients(
    module: nn.Module,
    loss: Loss,
    setting: Setting,
    replicas: int,
    context: Callable[[bool], AbstractContextManager[object]],
) -> Part:
    """Runs each of this replica's microbatches inside `context(is the last one)`."""

    def backward(inputs: Tensor, targets: Tensor) -> float:
        inputs, targets = (batch.chunk(replicas)[dist.get_rank() % replicas] for batch in (inputs, targets))
        total = 0.0
        for start in range(0, len(inputs), setting.microbatch):
            end = start + setting.microbatch
            with context(end >= len(inputs)):
                value = loss(module(inputs[start:end]), targets[start:end])
                (value * replicas).backward()  # replicas' gradients are averaged
            total += (value.full_tensor() if isinstance(value, DTensor) else value).item()
        return total * replicas / dist.get_world_size()

    return Part(module, backward)


def one_process(model: nn.Sequential, loss: Loss, job: Job) -> Part:
    return accumulate_gradients(model, loss, job.setting, 1, nullcontext)


def replicate(model: nn.Sequential, loss: Loss, job: Job) -> Part:
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return accumulate_gradients(ddp, loss, job.setting, CORES, lambda last: nullcontext() if last else ddp.no_sync())


def shard(model: nn.Sequential, loss: Loss, job: Job) -> Part:
    # A tied weight must be in one unit with both of its users, which is the root.
    return shard_units(model, list(model)[1:-1] if job.workload.tied else list(model), loss, job)


def shard_units(model: nn.Module, units: list[nn.Module], loss: Loss, job: Job) -> Part:
    """Gathers and reduces once a step, which is the least traffic that FSDP2 can be set to."""
    mesh = init_device_mesh(job.device, (CORES,))
    policy = MixedPrecisionPolicy(getattr(torch, job.dtype), reduce_dtype=torch.float32)
    for layer in units:
        fully_shard(layer, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    root = fully_shard(model, mesh=mesh, reshard_after_forward=False, mp_policy=policy)

    def context(last: bool) -> AbstractContextManager[object]:
        root.set_requires_gradient_sync(last)
        root.set_reshard_after_backward(last)
        root.set_is_last_backward(last)
        return nullcontext()

    return accumulate_gradients(model, loss, job.setting, CORES, context)


def tensor_parallel(model: nn.Sequential, loss: Loss, job: Job) -> Part:
    mesh = init_device_mesh(job.device, (CORES,))
    between = Shard(1) if job.setting.sequence_parallel else Replicate()
    embedding, *blocks, head = model
    # Preparing the input once makes one reduction serve all of the projections that read it.
    block_plan: dict[str, ParallelStyle] = {
        name: PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        for name in ("attention", "mlp")
    }
    for name in ("attention.q_proj", "attention.k_proj", "attention.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        block_plan[name] = ColwiseParallel()
    for name in ("attention.o_proj", "mlp.down_proj"):
        block_plan[name] = RowwiseParallel(output_layouts=between)
    head_plan: dict[str, ParallelStyle] = {"1": ColwiseParallel(input_layouts=between, use_local_output=False)}
    if job.setting.sequence_parallel:
        block_plan["attention_norm"] = block_plan["mlp_norm"] = head_plan["0"] = SequenceParallel()

    parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=between))
    for block in blocks:
        parallelize_module(block, mesh, block_plan)
    parallelize_module(head, mesh, head_plan)
    return accumulate_gradients(model, loss, job.setting, 1, lambda last: loss_parallel())


def pipeline(model: nn.Sequential, loss: Loss, job: Job) -> Part:
    layout, setting = job.layout, job.setting
    microbatches = job.workload.global_batch // setting.microbatch
    count, rank = len(setting.split), dist.get_rank()
    bounds = [0, *(1 + blocks for blocks in accumulate(setting.split[:-1])), len(model)]
    owned = [rank, count - 1 - rank] if layout.schedule == "ZBVZeroBubble" else list(range(rank, count, CORES))
    modules = nn.ModuleList(model[bounds[index] : bounds[index + 1]] for index in owned)
    stages = [
        PipelineStage(module, index, count, torch.get_default_device())
        for module, index in zip(modules, owned, strict=True)
    ]
    schedule = get_schedule_class(layout.schedule)(
        stages if len(stages) > 1 else stages[0], n_microbatches=microbatches, loss_fn=loss, scale_grads=False
    )

    def backward(inputs: Tensor, targets: Tensor) -> float:
        losses: list[Tensor] = []
        schedule.step(*[inputs] * (0 in owned), target=targets, losses=losses, return_outputs=False)
        return sum(value.item() for value in losses)

    return Part(modules, backward)


BY_AXIS = {"threads": one_process, "dp_replicate": replicate, "dp_shard": shard, "tp": tensor_parallel, "pp": pipeline}
