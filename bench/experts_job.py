"""What both sides of the benchmark of experts agree on."""

from dataclasses import dataclass

EXPERTS = 16
ACTIVE = 2


@dataclass(frozen=True)
class PeerSetting:
    microbatch: int
    # transformers' `experts_implementation`. `batched_mm` copies the weights for each token, which takes tens of GB.
    experts: str
    compiled: bool = False

    def __str__(self) -> str:
        return f"microbatch {self.microbatch}, `{self.experts}`" + ", compiled" * self.compiled
