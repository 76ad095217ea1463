"""Modules that Python exports, trained by braid, against the eager model in one process."""

import copy
import runpy
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from script_models import Decoder, Dynamic, Ensemble, ResNet, Stock
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# The layouts, by whose buffers the second half of a batch sees: those that the first half has left in this step, in the
# step before, or none but its own.
LAYOUTS = {
    "shared": ["1F1B", "ZBVZeroBubble", "tracer"],
    "broadcast": ["ddp", "direct"],
    "own": ["whole", "fsdp", "recomputed"],
}
BLOCKS = {
    ResNet: "stem tower.0 tower.1 tower.2 policy value",
    Decoder: "embed blocks.0 blocks.1 blocks.2 head",
    Stock: "table lstm encoder.layers.0 encoder.layers.1 head",
    Dynamic: "teacher first repeated frozen rare last",
    Ensemble: "members.0 members.1 rounded last",
}


@pytest.fixture(autouse=True)
def doubles():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def train_eagerly(model, batches, buffers):
    """Runs the halves of each batch in turn. Returns the trained model, and each step's gradients."""
    model = copy.deepcopy(model)
    second = model if buffers == "shared" else copy.deepcopy(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, last = name.rpartition(".")
        setattr(second.get_submodule(owner), last, parameter)
    steps = []
    for batch in batches:
        for half, replica in enumerate([model, second]):
            outputs = tree_leaves(replica(*(x.chunk(2)[half] for x in batch)))
            sum(output.square().mean() / 2 for output in outputs if output is not None).backward()
        steps.append({name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None})
        with torch.no_grad():
            for name, gradient in steps[-1].items():
                model.get_parameter(name).sub_(gradient, alpha=0.01)
        model.zero_grad()
        if buffers == "broadcast":
            second.load_state_dict(model.state_dict())
    return model, steps


def run_probe(bin_dir, folder, *words):
    return subprocess.run([bin_dir / "script_probe", folder, *words], capture_output=True, text=True, timeout=120)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("kind", "export", "stages", "left_out"),
    [
        (ResNet, "script", ["stem", "tower.1.conv"], []),
        (ResNet, "trace", ["stem", "tower.2"], []),
        (Decoder, "script", ["embed", "blocks.1"], []),
        (Decoder, "trace", ["embed", "blocks.2.mlp"], []),
        (Stock, "script", ["table", "encoder.layers.1"], ["tracer"]),
        (Stock, "trace", ["table", "encoder"], ["tracer"]),
        (Dynamic, "script", ["first", "rare"], ["tracer"]),
        (Ensemble, "script", ["members", "last"], ["tracer"]),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else value if isinstance(value, str) else "",
)
def test_every_layout_trains_as_one_process_does(bin_dir, tmp_path, kind, export, stages, left_out):
    model = kind()
    batches = [kind.batch(rows) for rows in (4, 4, 4, 4, 6, 4)]
    if export == "script":
        torch.jit.script(model).save(tmp_path / "model.pt")
    else:
        traced = torch.jit.trace(copy.deepcopy(model), batches[0], strict=False, check_trace=False)
        traced.load_state_dict(model.state_dict())  # tracing has updated the running statistics
        traced.save(tmp_path / "model.pt")
    torch.save(batches, tmp_path / "batches.pt")
    layouts = {name: buffers for buffers, names in LAYOUTS.items() for name in names if name not in left_out}

    probe = run_probe(bin_dir, tmp_path, *stages, *layouts)
    assert probe.returncode == 0, probe.stderr
    assert probe.stdout.split() == BLOCKS[kind].split()
    references = {buffers: train_eagerly(model, batches, buffers) for buffers in LAYOUTS}
    for layout, buffers in layouts.items():
        trained, expected = references[buffers]
        ranks = [torch.load(tmp_path / f"{layout}.{rank}.gradients.pt", weights_only=False) for rank in (0, 1)]
        for first, second, wanted in zip(*ranks, expected, strict=True):
            assert first.keys() | second.keys() == wanted.keys(), layout
            for name, gradient in [*first.items(), *second.items()]:
                assert gradient.allclose(wanted[name], rtol=1e-9, atol=1e-11), (layout, name)
        state = torch.jit.load(tmp_path / f"{layout}.pt").state_dict()
        torch.testing.assert_close(dict(state), dict(trained.state_dict()), rtol=1e-9, atol=1e-11, msg=layout)


def test_a_frozen_module_is_refused(bin_dir, tmp_path):
    torch.jit.freeze(torch.jit.script(ResNet().eval())).save(tmp_path / "model.pt")
    probe = run_probe(bin_dir, tmp_path, "stem", "policy")
    assert probe.returncode == 1
    assert "without torch.jit.freeze" in probe.stderr


def test_the_example_trains_a_module_that_python_loads_again(braid, bin_dir, tmp_path, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(sys, "argv", ["export.py", str(tmp_path / "model.pt")])
    runpy.run_path(str(ROOT / "examples" / "torchscript" / "export.py"), run_name="__main__")
    stripes = torch.arange(12.0).remainder(2).expand(1, 12, 12)
    pictures = torch.stack([stripes, stripes.mT]).repeat(8, 1, 1, 1) + torch.randn(16, 1, 12, 12)
    for layout in ("ddp", "fsdp", "pipeline"):
        words = [layout, "model.pt", f"{layout}.pt"]
        braid("launch", "-n", 2, "--", bin_dir / "example_torchscript_train", *words, cwd=tmp_path, status=0)
        assert torch.jit.load(tmp_path / f"{layout}.pt").eval()(pictures).argmax(1).tolist() == [0, 1] * 8, layout
