"""One rank of transformers' Mixtral under FSDP2, started as `python -m bench.experts_peer FOLDER RANK`."""

import pickle
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from bench import peer
from bench.experts_job import ACTIVE, EXPERTS, PeerSetting
from bench.peer_layouts import Part, shard_units
from bench.workloads import ROPE_THETA, Job


class Logits(nn.Module):
    """The model without its balance loss, which braid computes and the peer is spared."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits
        return logits


def build(setting: PeerSetting, job: Job) -> Part:
    shape = job.workload
    config = transformers.AutoConfig.for_model(
        "mixtral",
        vocab_size=shape.vocabulary,
        hidden_size=shape.dim,
        intermediate_size=shape.ffn // ACTIVE,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_local_experts=EXPERTS,
        num_experts_per_tok=ACTIVE,
        rope_theta=ROPE_THETA,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        config, attn_implementation="sdpa", experts_implementation=setting.experts
    )
    if job.weights:
        model.load_state_dict(transformers.AutoModelForCausalLM.from_pretrained(job.weights.parent).state_dict())
    loss = peer.summed_loss(job)
    if setting.compiled:
        for module in (*model.model.layers, model.model.norm):
            module.compile()
        loss = torch.compile(loss, dynamic=False)
    return shard_units(Logits(model.train()), [model.model.embed_tokens, *model.model.layers], loss, job)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    peer.main(folder, int(sys.argv[2]), partial(build, pickle.loads((folder / "setting.pickle").read_bytes())))
