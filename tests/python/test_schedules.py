"""`braid schedule`, and braid's schedules against PyTorch's."""

import itertools
import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import ROOT
from pytorch_schedules import STAGES_PER_RANK, pytorch_csv, pytorch_csvs

DOCS = ROOT / "docs"
RANKS = [1, 2, 3, 4, 6]
MICROBATCHES = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 24]


def figures(braid, *args):
    return [json.loads(line) for line in braid("schedule", "--json", *args, status=0).stdout.splitlines()]


@pytest.fixture(scope="module")
def pytorch_files(tmp_path_factory):
    """The name of the schedule in each of PyTorch's files."""
    folder = tmp_path_factory.mktemp("csv")
    files = {}
    for ranks, microbatches in itertools.product(RANKS, MICROBATCHES):
        for name, stages_per_rank, communication, text in pytorch_csvs(ranks, microbatches):
            path = folder / f"{name}-{ranks}-{stages_per_rank}-{microbatches}-{communication}.csv"
            path.write_bytes(text.encode())
            files[str(path)] = name
    return files


def test_pytorch_files_hold_every_form(pytorch_files):
    assert set(pytorch_files.values()) == set(STAGES_PER_RANK)
    text = "".join(Path(path).read_text() for path in pytorch_files)
    for form in [",,", ")OVERLAP_F_B", "0I0", "SEND_B", "UNSHARD", "REDUCE_GRAD"]:
        assert form in text


@pytest.mark.parametrize(
    "costs",
    [
        "",
        "--forward 4 --input 5 --weight 3",
        "--forward 3",
        "--input 3",
        "--weight 3",
        "--transfer 0.25",
    ],
)
def test_no_schedule_is_worse_than_pytorchs(braid, pytorch_files, costs):
    def key(name, row):
        return name, row["ranks"], row["stages"], row["microbatches"]

    grid = ["--ranks", ",".join(map(str, RANKS)), "--microbatches", ",".join(map(str, MICROBATCHES)), *costs.split()]
    ours = {}
    for count in range(1, 5):
        names = [name for name, counts in STAGES_PER_RANK.items() if count in counts]
        ours |= {key(row["schedule"], row): row for row in figures(braid, *names, "--stages-per-rank", count, *grid)}

    theirs = figures(braid, *pytorch_files, *costs.split())
    assert len(theirs) == len(pytorch_files)
    worse = []
    for peer in theirs:
        row = ours[key(pytorch_files[peer["schedule"]], peer)]
        assert row["placement"] == peer["placement"]
        if row["step_time"] > peer["step_time"] or max(row["peak_activations"]) > max(peer["peak_activations"]):
            worse.append((row, peer))
    assert worse == []


@pytest.mark.parametrize("communication", [False, True])
@pytest.mark.parametrize("name", STAGES_PER_RANK)
def test_pytorchs_files_run_and_give_one_processs_gradients(braid, tmp_path, name, communication):
    ranks = 2 if communication else 3
    (tmp_path / "s.csv").write_text(pytorch_csv(name, ranks, 6, STAGES_PER_RANK[name][0], communication))
    (tmp_path / "job.toml").write_text(
        f"job.output = 'run'\nmodel = {{dim = 8, layers = 4, heads = 2}}\ndata.path = 'job.toml'\n"
        "training = {seq_len = 5, global_batch = 13}\nverify = {steps = 2, tolerance = 1e-5}\n"
        f"parallel = {{pp = {ranks}, dp_shard = {1 + communication}, schedule_file = 's.csv', timeout = 60}}"
    )
    braid("verify", tmp_path / "job.toml", status=0)


def test_prints_the_timeline_and_figures(braid):
    output = braid("schedule", "1f1b", "--ranks", 2, "--microbatches", 2, status=0).stdout
    assert "rank 1  ....1F0 1B0---- 1F1 1B1----" in output
    assert re.search(r"step time +9\nbubble share +33.3%\npeak activations +2 \(by rank: 2 1\)", output)


def test_takes_a_cost_for_each_stage(braid):
    (row,) = figures(braid, "--forward", "1,10", "--activation", "2,3", "GPipe", "-p", 2, "-m", 1, "--transfer", 0.5)
    assert (row["step_time"], row["peak_activations"]) == (16, [2, 3])


def test_reads_back_the_csv_that_it_writes(braid, tmp_path):
    (written,) = figures(braid, "V-Half", "--csv", tmp_path / "a b.csv", "--communication")
    (read,) = figures(braid, tmp_path / "a b.csv")
    assert read | {"schedule": "V-Half"} == written
    assert "0SEND_F0" in (tmp_path / "a b.csv").read_text()
    assert braid("schedule", "GPipe", "-p", 2, "-m", 1, "--csv", "-", status=0).stdout == "0F0,0B0\n1F0,1B0\n"


def test_a_file_name_stays_text_in_the_picture(braid, tmp_path):
    name = "<g>é&\udcff\x01.csv"
    (tmp_path / name).write_text("0F0,0B0\n")
    braid("schedule", name, "--svg", "out.svg", cwd=tmp_path, status=0)
    assert "<g>é&" in "".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("ZBH1", "did you mean 'ZB-H1'"),
        ("1F1B --microbatches 0", "at least 1"),
        ("1F1B --forward 1,2", "--forward has 2 values, but 1F1B has 4 stages"),
        ("1F1B --weight -1", "not -1"),
        ("--svg out.svg", "one schedule"),
        ("bad.csv --ranks 2", "--ranks has no use with a CSV file"),
        ("bad.csv", "bad.csv:1:5: rank 0: 0F0 is repeated"),
        ("absent.csv", "cannot read 'absent.csv'"),
        ("/dev/zero", "'/dev/zero' is a device"),
    ],
)
def test_refuses_bad_input(braid, tmp_path, args, message):
    (tmp_path / "bad.csv").write_text("0F0,0F0\n")
    assert message in braid("schedule", *args.split(), cwd=tmp_path, status=2).stderr


def test_reads_a_pipe_unless_it_is_endless(bin_dir):
    def piped(source):
        command = ["sh", "-c", f'{source} | "$0" schedule /dev/stdin --csv -', bin_dir / "braid"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert piped("echo 0F0 0B0").stdout == "0F0,0B0\n"
    endless = piped("yes 0F0")
    assert endless.returncode == 2
    assert "256 MiB" in endless.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--parallel.schedule_file /dev/zero", ["parallel.schedule_file", "/dev/zero"]),
        ("--training.global_batch 2000000 --training.microbatch 1", ["65536", "training.microbatch to 31"]),
    ],
)
def test_a_job_is_refused_if_its_schedule_is_endless_or_huge(braid, small_job, options, words):
    message = braid(*small_job[1:], *options.split(), status=2).stderr
    assert all(word in message for word in words), message


@pytest.mark.parametrize("options", ["", "1F1B", "1F1B --json", "1F1B --csv -"])
def test_a_full_disk_is_an_error(bin_dir, options):
    with open("/dev/full", "w") as full:
        command = [bin_dir / "braid", "schedule", *options.split()]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert process.returncode == 1
    assert "standard output" in process.stderr


def test_a_file_name_cannot_steer_the_terminal(braid, tmp_path):
    name = "\x1b[2J\x9b.csv"
    (tmp_path / name).write_text("0F0,0B0\n")
    for others in ([], ["1F1B"], ["--json"]):
        output = braid("schedule", name, *others, cwd=tmp_path, status=0).stdout
        assert not set(output) & set("\x1b\x9b")
    assert json.loads(output)["schedule"] == name


def test_the_manual_shows_what_the_program_prints_and_draws(braid, tmp_path):
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    sessions = re.findall(r"^\$ braid (schedule .*?)\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    assert sessions
    for command, output in sessions:
        assert braid(*command.split(), status=0).stdout == output

    for name in {row["schedule"] for row in figures(braid)}:
        braid("schedule", name, "--per-rank", "--svg", tmp_path / "out.svg", status=0)
        assert (DOCS / "images" / f"schedule-{name.lower()}.svg").read_text() == (tmp_path / "out.svg").read_text()
