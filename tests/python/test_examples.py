import re

import pytest
from conftest import ROOT


def run_example(braid, bin_dir, name, ranks, *arguments):
    output = braid("launch", "-n", ranks, "--", bin_dir / f"example_{name}", *arguments, status=0).stdout
    assert float(re.search(r"the gradients agree with one process's within (\S+)", output)[1]) <= 1e-5
    return {int(step): float(loss) for step, loss in re.findall(r"(\d+): loss ([\d.]+)", output)}


@pytest.mark.parametrize("source", sorted((ROOT / "examples").glob("*.cpp")), ids=lambda source: source.stem)
def test_each_has_right_gradients_and_learns_when_run_as_its_comment_says(braid, bin_dir, source):
    ranks, name = re.search(r"braid launch -n (\d+) -- example_(\w+)", source.read_text()).groups()
    first, *_, last = run_example(braid, bin_dir, name, ranks).values()
    assert last < first / 2


def test_hsdp_resumes_on_another_number_of_ranks(braid, bin_dir, tmp_path):
    before = run_example(braid, bin_dir, "hsdp", 4, tmp_path)
    after = run_example(braid, bin_dir, "hsdp", 3, tmp_path)
    assert after[61] < before[1] / 2
