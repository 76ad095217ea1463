"""A run's folder belongs to one job, and braid deletes and replaces only what it made."""

import os
import shutil
import subprocess
import tomllib

import numpy as np
import pytest
from conftest import losses, read_metrics, saved_steps, snapshot


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    return {folder / name: f"the user's {name}".encode() for name in names}


def test_the_users_files_in_the_folder_stay_where_they_are(run_job, tmp_path):
    names = ["tokens/training-0001.npy", "tokens/training-0123456789abcdef.npy", "tokens/validation-1.txt"]
    planted = plant(tmp_path / "run", [*names, "traces/mine.json", "tensorboard/mine", "checkpoints/notes.txt"])
    run_job("--validation.path text", command="verify")
    for text in ("one text ", "another text "):
        (tmp_path / "text").write_text(text * 100)
        run_job("--checkpoint.interval 0 --parallel.dp_shard 2")
    assert planted.items() <= snapshot(tmp_path / "run").items()
    assert len(list((tmp_path / "run" / "tokens").iterdir())) == len(names) + 1


def test_a_token_file_that_braid_made_stays_while_it_is_the_data(run_job, tmp_path):
    run_job()
    (made,) = (tmp_path / "run" / "tokens").iterdir()
    run_job(f"--data.path {made} --training.steps 5")
    assert made.exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.txt", "resolved.toml", "checkpoints"])
def test_a_file_of_the_users_under_one_of_the_runs_names_is_refused_untouched(run_job, tmp_path, name):
    planted = plant(tmp_path / "run", [name])
    assert name in run_job(status=2).stderr
    assert snapshot(tmp_path / "run") == planted


def test_only_folders_that_hold_a_checkpoint_and_nothing_else_are_pruned(run_job, tmp_path):
    run_job("--checkpoint.interval 2")
    planted = plant(tmp_path / "run" / "checkpoints", ["step-1/model.pt", "step-2/evaluation.txt"])
    run_job("--checkpoint.interval 1 --training.steps 7")
    assert saved_steps(tmp_path / "run") == [1, 2, 6, 7]
    assert planted.items() <= snapshot(tmp_path / "run").items()


def test_a_job_whose_folder_is_deleted_writes_nothing_into_the_next_jobs(run_job, start_job, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(200))
    old = start_job("--data.path", tmp_path / "tokens.npy", "--parallel.pp=2")
    for rank in old.ranks():
        rank.suspend()
    shutil.rmtree(tmp_path / "run")
    run_job()
    before = snapshot(tmp_path / "run")
    for rank in old.ranks():
        rank.resume()
    assert old.wait() == [2]
    assert "was removed while the job ran" in old.stderr
    assert snapshot(tmp_path / "run") == before


def test_a_job_whose_folder_is_moved_saves_there_and_stops(run_job, start_job, tmp_path):
    job = start_job("--parallel.dp_shard=2", "--job.max_restarts=1")
    (tmp_path / "run").rename(tmp_path / "moved")
    assert job.wait() == [2]
    (step,) = saved_steps(tmp_path / "moved")
    assert f"saved at step {step}" in job.stderr
    assert not (tmp_path / "run").exists()
    assert f"checkpoint of step {step}" in run_job(f"--job.output moved --training.steps {step + 1}").stdout


def test_verify_beside_a_live_job_reads_its_tokens_and_writes_none(run_job, start_job, tmp_path):
    job = start_job()
    tokens = snapshot(tmp_path / "run" / "tokens")
    run_job(command="verify")
    assert "another job is running" in run_job("--data.path job.toml", command="verify", status=2).stderr
    assert snapshot(tmp_path / "run" / "tokens") == tokens
    assert job.running()


def test_an_output_that_would_hide_or_delete_the_first_weights_is_refused(braid, run_job, tmp_path):
    run_job()
    braid("export", "run", "model", status=0, cwd=tmp_path)
    before = snapshot(tmp_path)
    assert "config.json" in run_job("--model.path model --job.output model/", status=2).stderr
    assert "another job.output" in run_job("--model.path run/checkpoints/step-4", status=2).stderr
    assert snapshot(tmp_path) == before
    assert "checkpoint of step 4" in run_job("--model.path run --training.steps 5").stdout


@pytest.mark.parametrize("output", ["corpus/run/", "corpus"])
def test_a_run_inside_its_data_is_no_data_of_its_own_or_of_the_next(run_job, tmp_path, output):
    (tmp_path / "corpus").mkdir()
    shutil.copy(tmp_path / "text", tmp_path / "corpus")
    run_job("--training.steps 5")
    for options in (f"--job.output {output}", f"--job.output {output} --training.steps 5"):
        run_job(f"--data.path corpus {options}")
    run_job("--data.path corpus --job.output next --training.steps 5")
    for run in (output, "next"):
        assert losses(read_metrics(tmp_path / run)) == losses(read_metrics(tmp_path / "run"))


def test_logs_and_exports_inside_the_data_are_no_data(braid, small_job, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(tmp_path / "text", tmp_path / "data")
    job = '"$@" --data.path . --job.output run --training.steps'
    (tmp_path / "data" / "slurm-1.out").write_text("Job started\nbraid: a notice\n")
    (tmp_path / "data" / "log").write_text("run: building\n")
    script = f'{job} 1 > a.log 2>&1; {job} 2 2>&1 | tee b.log; "$1" export run out; {job} 3 >> a.log'
    subprocess.run(["bash", "-eo", "pipefail", "-c", script, "-", *small_job], cwd=tmp_path / "data", check=True)
    assert saved_steps(tmp_path / "data" / "run") == [2, 3]
    braid("prepare", "data", "-o", "all.npy", cwd=tmp_path, status=0)
    assert np.load(tmp_path / "all.npy").tobytes() == (tmp_path / "text").read_bytes()


def test_a_file_of_the_users_under_the_name_of_the_runs_tokens_stays(run_job, tmp_path):
    run_job("--job.output first")
    (made,) = (tmp_path / "first" / "tokens").iterdir()
    mine = tmp_path / "run" / "tokens" / made.name
    mine.parent.mkdir(parents=True)
    np.save(mine, np.arange(9, dtype=np.uint8))
    assert "not written by braid" in run_job(status=2).stderr
    assert np.load(mine).tolist() == list(range(9))


def test_a_line_that_the_user_adds_to_the_metrics_stays(braid, run_job, tmp_path):
    run_job()
    with (tmp_path / "run" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"eval": "mine"}\n')
    run_job("--training.steps 5")
    assert read_metrics(tmp_path / "run")[4] == {"eval": "mine"}
    braid("report", tmp_path / "run", status=0)


@pytest.mark.parametrize("private", ["text", "model/model.safetensors", "run/checkpoints/step-4/*.safetensors"])
def test_a_checkpoint_is_no_more_readable_than_what_it_comes_from(braid, run_job, tmp_path, private):
    def modes(folder):
        return {path.stat().st_mode & 0o077 for path in (tmp_path / folder).iterdir()}

    run_job("--job.output base")
    braid("export", "base", "model", cwd=tmp_path, status=0)
    run_job("--model.path model")
    assert modes("run/checkpoints/step-4") == {(tmp_path / "text").stat().st_mode & 0o077}
    for path in tmp_path.glob(private):
        path.chmod(0o600)
    run_job("--model.path model --training.steps 5 --parallel.dp_shard 2")
    braid("export", "run", "out", cwd=tmp_path, status=0)
    assert modes("run/checkpoints/step-5") == modes("out") == {0}


def test_ranks_with_folders_of_their_own_are_refused_before_the_first_step(braid, small_job, tmp_path):
    script = f'exec "$@" --job.output={tmp_path}/of-$RANK'
    process = braid("launch", "-n", 2, "--", "sh", "-c", script, "sh", *small_job, "--parallel.pp=2", status=2)
    (line,) = process.stderr.splitlines()
    assert "of rank 1" in line
    assert "file system that all hosts share" in line


def test_a_tilde_is_the_home_folder_and_a_variable_is_refused(run_job, tmp_path):
    home = {"HOME": str(tmp_path / "home")}
    job = (tmp_path / "job.toml").read_text()
    (tmp_path / "job.toml").write_text(job.replace('"run"', '"~/runs/a"'))
    run_job(env=home)
    assert saved_steps(tmp_path / "home" / "runs" / "a") == [4]
    (tmp_path / "job.toml").write_text(job.replace('"run"', '"$HOME/runs/b"'))
    assert "environment variables" in run_job(env=home, status=2).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"home", "job.toml", "text"}


def test_every_command_takes_a_tilde(braid, run_job, tmp_path):
    (tmp_path / "work").mkdir()
    at_home = {"cwd": tmp_path / "work", "env": {"HOME": str(tmp_path)}}
    for command in (
        "train ~/job.toml --training.steps=1",
        "export ~/run ~/model",
        "generate ~/model -n 1 --prompt a --tokenizer=~/model",
        "report ~/run --output=~/page.html",
        "schedule 1F1B --csv=~/s.csv --svg=~/s.svg",
        "schedule ~/s.csv",
    ):
        braid(*command.split(), status=0, **at_home)
    assert "user who does not exist" in braid("export", "~/run", "~no-such-user/x", status=2, **at_home).stderr
    assert not list((tmp_path / "work").iterdir())


def test_any_bytes_in_a_path_are_escaped_on_screen_and_read_back_from_resolved_toml(braid, run_job, tmp_path):
    name = os.fsdecode(b"\x1b[31m\xff\\xff")
    (tmp_path / "text").rename(tmp_path / f"{name}.txt")
    process = run_job(f"--data.path {name}.txt --job.output {name}")
    assert not {"\x1b", "\ufffd"} & set(process.stdout + process.stderr)
    tomllib.loads((tmp_path / name / "resolved.toml").read_text())
    assert "step 4 already" in braid("train", tmp_path / name / "resolved.toml", status=0).stdout


def test_deleting_a_live_jobs_folder_succeeds_and_ends_the_job(start_job, tmp_path):
    job = start_job("--parallel.dp_shard=2", "--trace.steps=1")
    shutil.rmtree(tmp_path / "run")
    assert job.wait() == [2]
    assert job.stderr.count("was removed while the job ran") == 1
    assert not (tmp_path / "run").exists()


def test_the_resolved_toml_of_a_copied_run_does_not_act_on_the_original(braid, run_job, tmp_path):
    run_job()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    command = ["train", tmp_path / "copy" / "resolved.toml", "--training.steps=5"]
    assert "--job.output" in braid(*command, status=2).stderr
    braid(*command, "--job.output", tmp_path / "copy", status=0)
    assert (saved_steps(tmp_path / "run"), saved_steps(tmp_path / "copy")) == ([4], [4, 5])
