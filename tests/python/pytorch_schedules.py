"""The schedules of the installed PyTorch, as the CSV text that it would write."""

import csv
import io
import itertools
from unittest import mock

from torch.distributed.pipelining import _schedule_visualizer as visualizer
from torch.distributed.pipelining import schedules

# The stages a rank that PyTorch allows, as far as the tests go.
STAGES_PER_RANK = {
    "GPipe": [1],
    "1F1B": [1],
    "Interleaved1F1B": [2, 3, 4],
    "LoopedBFS": [2, 3, 4],
    "InterleavedZeroBubble": [2, 3, 4],
    "ZBVZeroBubble": [2],
    "DualPipeV": [2],
}

# The visualizer makes a new mock of a stage for each call, which costs far more than the schedule does.
_STAGE = mock.create_autospec(visualizer.PipelineStage, instance=True)


def pytorch_csv(name, ranks, microbatches, stages_per_rank=None, communication=False):
    """PyTorch's schedule of this name and shape, or None if it refuses the shape.

    With `communication`, it has transfers and sharding actions too. PyTorch has none for GPipe and 1F1B, which its
    action-list runtime does not run, so there its transfer pass is applied to the plain lists.
    """
    single = STAGES_PER_RANK[name] == [1]
    try:
        with mock.patch.object(visualizer.mock, "create_autospec", return_value=_STAGE):
            rows = visualizer.get_schedule_ops(
                name, ranks, microbatches, stages_per_rank, with_comms=communication and not single
            )
    except ValueError:
        return None

    if name == "1F1B":  # its list numbers the last rank's forwards from 1, though its runtime does not
        number = itertools.count()
        rows[-1] = [
            action._replace(microbatch_index=next(number)) if action.computation_type == schedules.FORWARD else action
            for action in rows[-1]
        ]
    if single and communication:
        rows = schedules._add_send_recv(dict(enumerate(rows)), lambda stage: stage, ranks).values()

    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def pytorch_csvs(ranks, microbatches):
    """Yields (name, stages a rank, communication, text) for every schedule that PyTorch has for this shape."""
    for name, counts in STAGES_PER_RANK.items():
        for stages_per_rank, communication in itertools.product(counts, [False, True]):
            if text := pytorch_csv(name, ranks, microbatches, stages_per_rank, communication):
                yield name, stages_per_rank, communication, text
