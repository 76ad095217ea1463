"""What a run with experts reports, against transformers' routers and through the programs that read it."""

import json

import pytest
import torch
from conftest import read_metrics
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_report import Page
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


def test_the_loads_the_balance_loss_and_the_gradient_are_those_of_transformers_for_each_sequence(
    braid, run_job, tmp_path
):
    model = "--model.architecture=mixtral --model.experts=5 --model.balance_loss=0.5 --optimizer.lr=1e-20"
    output = run_job(f"{model} --data.shuffle=false --parallel.dp_shard=2 --training.steps=1").stdout
    braid("export", tmp_path / "run", tmp_path / "hub", status=0)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hub", dtype=torch.float32)
    text = torch.tensor(list((tmp_path / "text").read_bytes()[:33]))
    result = theirs(text[:-1].view(4, 8), output_router_logits=True)
    sequences = [part for logits in result.router_logits for part in logits.split(8)]
    balance = torch.stack([load_balancing_loss_func((part,), 5, 2) for part in sequences]).mean()
    loss = torch.nn.functional.cross_entropy(result.logits.flatten(0, 1), text[1:])
    (loss + 0.5 * balance).backward()
    counts = [logits.topk(2).indices.flatten().bincount(minlength=5).tolist() for logits in result.router_logits]

    (ours,) = read_metrics(tmp_path / "run")
    assert ours["expert_load"] == {"layers.0": counts[0], "layers.1": counts[1]}
    assert ours["max_expert_load"] == pytest.approx(max(map(max, counts)) / (64 / 5))
    assert (ours["loss"], ours["balance_loss"]) == pytest.approx((loss.item(), balance.item()), rel=1e-5)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    assert ours["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    idle = sum(weight.numel() for name, weight in theirs.named_parameters() if ".experts." in name) * 3 / 5
    assert f"{(theirs.num_parameters() - idle) / 1e3:.3g}k active" in output
    assert f"balance {ours['balance_loss']:.3f}" in output

    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [events.Scalars(f"expert_load/layers.1/{expert}")[0].value for expert in range(5)] == counts[1]
    braid("report", tmp_path / "run", status=0)
    text = Page((tmp_path / "run" / "report.html").read_text()).text
    assert "Balance loss" in text
    assert "\n".join(f"{count / (64 / 5):.2f}" for count in counts[1]) in text


def test_the_bias_follows_each_steps_loads_into_the_export(braid, run_job, tmp_path):
    model = "--model.architecture=deepseek_v3 --model.head_dim=6 --model.bias_update_rate=0.25"
    run_job(f"{model} --parallel.dp_replicate=2 --training.steps=2")
    run_job(f"{model} --parallel.pp=2")
    assert (
        "model.bias_update_rate" in run_job(f"{model} --training.steps=5 --model.bias_update_rate=0", status=2).stderr
    )
    loads = torch.tensor([step["expert_load"]["layers.1"] for step in read_metrics(tmp_path / "run")]).float()
    braid("export", tmp_path / "run", tmp_path / "hub", status=0)
    bias = load_file(tmp_path / "hub" / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert len(loads) == 4
    assert bias.any()
    assert bias.equal(0.25 * (loads.mean(1, keepdim=True) - loads).sign().sum(0))


def test_many_experts_are_recorded_less_often_and_as_histograms(braid, run_job, tmp_path):
    run_job("--model.architecture=olmoe --model.experts=300 --model.ffn=4 --training.steps=7")
    metrics = read_metrics(tmp_path / "run")
    assert [step["step"] for step in metrics if "expert_load" in step] == [1, 3, 6, 7]
    assert all(step["balance_loss"] > 0 for step in metrics)
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard"), size_guidance={"histograms": 0}).Reload()
    assert (
        events.Histograms("expert_load/layers.1")[-1].histogram_value.bucket == metrics[-1]["expert_load"]["layers.1"]
    )


def test_the_report_of_58_blocks_of_256_experts_is_small_and_a_damaged_load_is_refused(braid, tmp_path):
    loads = {f"layers.{block}": [(block * expert) % 97 for expert in range(256)] for block in range(3, 61)}
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 9, "expert_load": loads}) + "\n")
    braid("report", tmp_path, status=0)
    html = (tmp_path / "report.html").read_text()
    assert len(html) < 300_000
    assert [line for line in Page(html).text.splitlines() if line.startswith("layers.")] == list(loads)

    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 9, "expert_load": {"layers.0": [1, "x"]}}) + "\n")
    assert "metrics.jsonl:1" in braid("report", tmp_path, status=2).stderr
