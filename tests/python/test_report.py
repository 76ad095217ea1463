"""What a run leaves to look at, read by the programs that it is meant for."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from conftest import lines_in, losses, read_metrics, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chaos.jobs import Job

PIPELINE = ["--parallel.pp=2", "--parallel.dp_shard=2", "--training.microbatch=1"]
HOSTILE = "<img src=x onerror=alert(1)> & \"é'"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def count(self, tag, style=None):
        return sum(name == tag and style in (None, attributes.get("class")) for name, attributes in self.tags)


def test_tensorboard_reads_each_step_once_after_a_resume(braid, small_job, tmp_path):
    options = ["--checkpoint.interval=3", "--validation.fraction=0.1"]
    braid(*small_job[1:], *options, "--training.steps=5", status=0)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-5")
    braid(*small_job[1:], *options, "--training.steps=7", "--optimizer.lr=0.1", "--job.allow_changes=true", status=0)
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 8))
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(read_metrics(tmp_path / "run")))
    assert {"grad_norm", "lr", "tokens_per_second", "peak_memory_mb", "validation_loss"} < set(events.Tags()["scalars"])


def test_the_log_the_metrics_and_the_report_have_the_mfu_of_a_known_peak(braid, small_job, tmp_path):
    def mfu_of_a_token(*options):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        output = braid(*small_job[1:], "--training.steps=2", "--metrics.peak_tflops=0.1", *options, status=0).stdout
        last = read_metrics(tmp_path / "run")[-1]
        assert f"MFU {100 * last['mfu']:4.1f}%" in output
        return last["mfu"] / last["tokens_per_second"]

    assert mfu_of_a_token() == pytest.approx(2 * mfu_of_a_token("--parallel.dp_shard=2", "--training.recompute=full"))
    braid("report", tmp_path / "run", status=0)
    assert "Model FLOPs utilisation" in Page((tmp_path / "run" / "report.html").read_text()).text


def test_a_trace_has_every_ranks_actions_and_traffic_on_one_clock(braid, small_job, tmp_path):
    braid(*small_job[1:], *PIPELINE, "--training.steps=5", "--trace.steps=2,4", status=0)
    assert sorted(file.name for file in (tmp_path / "run" / "traces").iterdir()) == ["step-2.json", "step-4.json"]
    events = json.loads((tmp_path / "run" / "traces" / "step-4.json").read_text())["traceEvents"]
    ranks = [[e for e in events if e["ph"] == "X" and e["pid"] == rank + 1] for rank in range(4)]
    for spans in ranks:
        assert any(span["name"].startswith("reduce_scatter #") for span in spans)
        ends = []
        for span in spans:
            ends = [end for end in ends if end > span["ts"]]
            assert all(span["ts"] + span["dur"] <= end for end in ends), "spans must nest"
            ends.append(span["ts"] + span["dur"])
    first, second = ({span["name"]: span["ts"] + span["dur"] for span in ranks[rank]} for rank in (0, 2))
    for microbatch in range(2):
        assert (
            first[f"0F{microbatch}"] < second[f"1F{microbatch}"] < second[f"1B{microbatch}"] < first[f"0B{microbatch}"]
        )


@pytest.fixture
def two_runs(braid, small_job, tmp_path):
    """The report of a finished run with a hostile name, and of one in progress."""
    braid(*small_job[1:], *PIPELINE, "--job.output", tmp_path / HOSTILE, "--validation.fraction=0.1", status=0)
    with Job([*small_job, "--training.steps=1000000"]):
        wait_until(lambda: lines_in(tmp_path / "run" / "metrics.jsonl") > 50)
        braid("report", HOSTILE, "run", "-o", "both.html", cwd=tmp_path, status=0)
    return tmp_path / "both.html"


def assert_complete(page):
    assert page.count("polyline") == 2 * 6
    assert page.count("rect", "F") >= 2 * (4 + 8 // 8)
    assert HOSTILE in page.text
    assert "pp 2 x dp_replicate 1 x dp_shard 2" in page.text
    assert re.search(r"As simulated .* bubble of \d", page.text)
    assert page.count("img") + page.count("script") + page.count("link") == 0


def test_the_report_lays_runs_over_each_other_and_keeps_names_text(two_runs):
    assert_complete(Page(two_runs.read_text()))


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_chromium_shows_the_report(two_runs, tmp_path):
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--window-size=1400,1500"]
    browser += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run(
        [*browser, f"--screenshot={tmp_path}/report.png", "--dump-dom", two_runs.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert_complete(Page(shown.stdout))
    assert (tmp_path / "report.png").stat().st_size > 30_000


def test_what_is_no_run_is_refused(braid, tmp_path):
    assert "metrics.jsonl" in braid("report", tmp_path, status=2).stderr
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "lo')
    braid("report", tmp_path, status=0)
    (tmp_path / "metrics.jsonl").write_text('oops\n{"step": 2}\n')
    assert "metrics.jsonl:1" in braid("report", tmp_path, status=2).stderr


@pytest.fixture
def tiny_run(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    return tmp_path


def test_only_a_page_of_braids_own_is_replaced(braid, tiny_run):
    page = tiny_run / "report.html"
    page.write_text("<!doctype html>\n<title>My notes on braid: a report</title>")
    for options in ([], ["-o", page]):
        assert "report.html' is there already" in braid("report", tiny_run, *options, status=2).stderr
        assert "My notes" in page.read_text()
    page.unlink()
    braid("report", tiny_run, status=0)
    page.chmod(0o600)
    (tiny_run / "metrics.jsonl").write_text('{"step": 4321, "loss": 2}\n')
    braid("report", tiny_run, status=0)
    assert "<td>4321" in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_page(braid, bin_dir, tiny_run):
    braid("report", tiny_run, status=0)
    before = {file: file.read_bytes() for file in tiny_run.iterdir()}
    command = ["prlimit", "--fsize=1024", bin_dir / "braid", "report", tiny_run]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "report.html" in process.stderr
    assert {file: file.read_bytes() for file in tiny_run.iterdir()} == before
