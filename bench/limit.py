"""The limit of a training step's speed: the model's FLOPs at the rate of the processor's best matrix product."""

import json
import statistics
import subprocess
from dataclasses import dataclass, field

from bench import runs, tables
from bench.workloads import CORES, Workload


@dataclass
class Limit:
    """The FLOP/s of each library's product, at the sizes of a workload's MLP, as often as they have been measured."""

    workload: Workload
    dtype: str
    rates: list[dict[str, float]] = field(default_factory=list)

    def measure(self) -> float:
        """Returns the limit of this moment, in tokens/s."""
        # Without instructions for bfloat16, the best way to multiply it is in float32.
        dtype = self.dtype if runs.has_bfloat16_products() else "float32"
        arguments = [self.workload.dim, self.workload.ffn, dtype, CORES]
        self.rates.append(json.loads(subprocess.check_output([runs.BIN / "bench_products", *map(str, arguments)])))
        return max(self.rates[-1].values()) / self.workload.flop_per_token

    def onednn_beats_mkl(self) -> bool:
        """Whether the peer may gain from oneDNN in float32. In bfloat16, PyTorch uses oneDNN by itself."""
        leads = (rates.get("oneDNN", 0) / rates["at::mm"] for rates in self.rates)
        return statistics.median(leads) > 1

    def __str__(self) -> str:
        rates = (
            f"{library} {tables.summary((rates[library] / 1e9 for rates in self.rates), '.0f')}"
            for library in self.rates[0]
        )
        return f"Matrix products, in GFLOP/s: {', '.join(rates)}."
