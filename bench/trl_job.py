"""What the benchmark of fine-tuning asks of TRL. Unlike trl_peer.py, this module is quick to import."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Batching = Literal["single chats", "packing", "grouped by length"]


@dataclass(frozen=True)
class TrlSetting:
    """Every setting has fused AdamW and TRL's chunked loss, and no gradient checkpointing."""

    batching: Batching
    microbatch: int = 1  # Packed rows, or else chats.
    ranks: int = 1
    bfloat16: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        flags = {f"{self.ranks} ranks": self.ranks > 1, "bfloat16": self.bfloat16, "compiled": self.compiled}
        return ", ".join([self.batching, f"microbatch {self.microbatch}", *filter(flags.__getitem__, flags)])


@dataclass(frozen=True)
class FineTuning:
    """The same work for braid and for TRL."""

    model: str
    chats: Path
    seq_len: int
    batch_tokens: int
    learning_rate: float
    lora_rank: int
    steps: int
