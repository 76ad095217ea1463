"""One rank of TRL's SFTTrainer. `python -m bench.trl_peer FOLDER` trains the job that fine_tuning.py left in FOLDER."""

import json
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from bench.trl_job import FineTuning, TrlSetting


class Meter(transformers.TrainerCallback):
    """Counts what a trainer's steps hold, and writes a line for each step with the keys of braid's metrics."""

    def __init__(self, trainer: Any, path: Path) -> None:
        self.trainer, self.path = trainer, path
        self.sums = torch.zeros(3, dtype=torch.float64)
        self.collate, trainer.data_collator = trainer.data_collator, self.counted_batch
        self.training_step, trainer.training_step = trainer.training_step, self.counted_step
        trainer.add_callback(self)

    def counted_batch(self, examples: list[dict[str, Any]]) -> Any:
        return self.collate(examples) | {"tokens": torch.tensor(sum(len(row["input_ids"]) for row in examples))}

    def counted_step(self, model: Any, inputs: dict[str, Any], *args: Any) -> Any:
        tokens, trained = inputs.pop("tokens"), inputs["labels"][:, 1:].ne(-100).sum()
        loss = self.training_step(model, inputs, *args)
        self.sums += torch.tensor([tokens, trained, loss / self.trainer.accelerator.num_processes])
        return loss

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.passes_end = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        tokens, trained, loss = self.trainer.accelerator.reduce(self.sums, "sum").tolist()
        end = time.perf_counter()
        line = {
            "loss": loss,
            "tokens": tokens,
            "trained_tokens": trained,
            "tokens_per_second": tokens / (end - self.start),
        }
        if self.trainer.is_world_process_zero():
            with self.path.open("a") as file:
                print(json.dumps(line | {"seconds_in_passes": self.passes_end - self.start}), file=file)
        self.sums.zero_()
        self.start = end


def make_trainer(job: FineTuning, setting: TrlSetting, folder: Path) -> Any:
    chats = datasets.Dataset.from_parquet(str(job.chats), cache_dir=str(folder / "datasets"))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.model)
    packs = setting.batching == "packing"
    lengths = (len(tokenizer.apply_chat_template(chat["messages"])["input_ids"]) for chat in chats)
    microbatch_tokens = setting.microbatch * (job.seq_len if packs else statistics.mean(lengths))
    config = SFTConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        ddp_backend="gloo" if setting.ranks > 1 else None,
        ddp_find_unused_parameters=False,
        model_init_kwargs={"dtype": torch.float32},
        bf16=setting.bfloat16,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=job.learning_rate,
        max_steps=job.steps,
        max_length=job.seq_len,
        assistant_only_loss=True,
        packing=packs,
        train_sampling_strategy="group_by_length" if setting.batching == "grouped by length" else "random",
        per_device_train_batch_size=setting.microbatch,
        gradient_accumulation_steps=max(round(job.batch_tokens / microbatch_tokens / setting.ranks), 1),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = None
    if job.lora_rank > 0:
        lora = peft.LoraConfig(
            r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    trainer: Any = SFTTrainer(job.model, config, train_dataset=chats, processing_class=tokenizer, peft_config=lora)
    if setting.compiled:
        # The blocks share one compilation. `torch_compile` would compile each of them anew, for many minutes.
        for module in trainer.model.modules():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                module.compile(dynamic=True)
    return trainer


def main(folder: Path) -> None:
    job, setting = pickle.loads((folder / "job.pickle").read_bytes())
    trainer = make_trainer(job, setting, folder)
    Meter(trainer, folder / "run" / "metrics.jsonl")
    trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
