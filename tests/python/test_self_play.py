"""The two programs of examples/self_play, and the page that shows their difference."""

import difflib
import re
import subprocess

import pytest
import torch
from conftest import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.load")


def saved(folder):
    """The net's state, and Adam's first moment, which after one step is a tenth of each parameter's gradient."""
    net, optimizer = torch.jit.load(folder / "net.pt"), torch.jit.load(folder / "optimizer.pt")
    group = getattr(optimizer.param_groups, "param_groups/0")
    gradients = {
        name: getattr(optimizer.state, getattr(group, f"params/{index}")).exp_avg
        for index, (name, _) in enumerate(net.named_parameters())
    }
    return gradients, dict(net.named_buffers())


def test_three_ranks_have_the_gradients_and_statistics_of_one_process(braid, bin_dir, tmp_path):
    (tmp_path / "alone").mkdir()
    subprocess.run([bin_dir / "example_self_play_one_process", "1"], cwd=tmp_path / "alone", check=True)
    braid("launch", "-n", 3, "--", bin_dir / "example_self_play_distributed", 1, status=0, cwd=tmp_path)
    for actual, expected in zip(saved(tmp_path), saved(tmp_path / "alone"), strict=True):
        assert len(expected) > 30
        for name, value in expected.items():
            assert (actual[name] - value).double().norm() < 2e-5 * value.double().norm(), name


def test_the_page_shows_the_whole_difference_of_under_ten_lines():
    before, after = (
        (ROOT / "examples" / "self_play" / f"{name}.cpp").read_text().splitlines()
        for name in ("one_process", "distributed")
    )
    changes = [line for line in difflib.unified_diff(before, after, n=0) if re.match(r"[-+] |\+#", line)]
    shown = re.search(r"```diff\n(.*?)```", (ROOT / "docs" / "self-play.md").read_text(), re.DOTALL)[1]
    assert changes == shown.splitlines()
    assert sum(line.startswith("+") for line in changes) < 10
