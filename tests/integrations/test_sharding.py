"""FSDP on real gloo ranks: the weights of one process, half the memory on each rank, and resuming on other ranks."""

import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from integrations import test_trainer as one
from programs.leave import leave
from tiny_models import N_VOCAB, tiny_lm

from fastai_compactlm.all import CorpusError, SmallGPT
from fastai_compactlm.model.introspection import get_full_tensor, get_local_tensor

ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "max_grad_norm": 0.5, "lr_scheduler_type": "linear"}
CASES = {  # the model's kind, the keywords of `causal_lm_trainer`, and `TrainingArguments`
    "plain": ("llama", {}, {}),
    "tied": ("gpt2", {}, {}),
    "small_gpt": ("small_gpt", {}, {}),
    "experts": ("mixtral", {}, {}),
    "micro_batches": ("llama", {"micro_batch_tokens": 8}, one.ACCUMULATED),
    "lora": ("llama", {"lora": 4}, {"activation_checkpointing": True}),
    "bf16": ("llama", {"precision": "bf16"}, {}),
    "logits": ("llama", {}, {"label_smoothing_factor": 0.2}),
    "adamw": ("llama", {}, ADAMW | {"save_strategy": "steps", "save_steps": 3}),
}


def make_trainer(directory, case, *, rows, fsdp):
    kind, keywords, options = CASES[case]
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if kind == "gpt2" else {}
    model = SmallGPT(N_VOCAB, one.SEQ_LEN, width=16) if kind == "small_gpt" else tiny_lm(kind, **no_dropout)
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows, "logging_steps": 1}
    corpus = one.make_corpus(prompts=True)
    if case == "tied":  # the option of `TrainingArguments` acts as the keyword does
        options, fsdp = {"fsdp": fsdp}, False
    return one.make_trainer(directory / case, model, corpus, keywords | {"fsdp": fsdp}, **sizes | options)


def get_results(trainer):
    history = [row for row in trainer.state.log_history if "loss" in row]
    return {
        "weights": torch.cat([get_full_tensor(weight.detach()).flatten() for weight in trainer.model.parameters()]),
        "losses": torch.tensor([row["loss"] for row in history]),
        "norms": torch.tensor([row["grad_norm"] for row in history]),
        "valid_loss": torch.tensor(trainer.evaluate()["eval_loss"]),
    }


def count_local_values(tensors):
    return sum(get_local_tensor(tensor).numel() for tensor in tensors if tensor.ndim)


def run_two_ranks(directory):
    results = {}
    for case in CASES:
        trainer = make_trainer(directory, case, rows=1, fsdp=True)
        trainer.evaluate()  # which must leave the weights sharded
        trainer.train()
        results[case] = get_results(trainer)
        if case in ("tied", "lora"):
            trainer.save_model(str(directory / f"saved_{case}"))
    states = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    results["counts"] = count_local_values(trainer.model.parameters()), count_local_values(states)
    return results


def run_one_rank(directory):
    trainer = make_trainer(directory / "resumed", "adamw", rows=2, fsdp=True)
    trainer.train(str(directory / "adamw/checkpoint-3"))
    return get_results(trainer)


def launch_ranks(directory, rank_count):
    launch = [f"--nproc-per-node={rank_count}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    program = ["--local-addr=127.0.0.1", "--module", "integrations.test_sharding", directory, str(rank_count)]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *program]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr[-5000:]
    return [torch.load(directory / f"{rank}-of-{rank_count}.pt") for rank in range(rank_count)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("sharding")


@pytest.fixture(scope="module")
def ranks(directory):
    return launch_ranks(directory, 2)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_as_one_process(tmp_path, ranks, case):
    trainer = make_trainer(tmp_path, case, rows=2, fsdp=False)
    trainer.train()
    tolerance = 0.1 if case == "bf16" else 1e-3 if case == "adamw" else 1e-4
    for actual in ranks:
        torch.testing.assert_close(actual[case], get_results(trainer), atol=tolerance, rtol=tolerance)


def test_each_rank_holds_half_of_the_weights_and_optimizer_state(ranks):
    total = tiny_lm("llama").num_parameters()
    for weight_count, state_count in (actual["counts"] for actual in ranks):
        assert weight_count == pytest.approx(total / 2, rel=0.01) and state_count == 2 * weight_count


def test_checkpoint_resumes_under_another_world_size(directory, ranks):
    assert list(directory.glob("adamw/checkpoint-3/*.shards-*/.metadata"))
    [resumed] = launch_ranks(directory, 1)
    torch.testing.assert_close(resumed, ranks[0]["adamw"], atol=1e-3, rtol=1e-3)
    with pytest.raises(CorpusError, match="was saved with fsdp=True"):
        make_trainer(directory / "plain", "adamw", rows=2, fsdp=False).train(str(directory / "adamw/checkpoint-3"))


def test_saved_model_reloads_in_plain_transformers(directory, ranks):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory / "saved_tied")
    assert torch.equal(one.flatten_weights(model), ranks[0]["tied"]["weights"])
    assert model.lm_head.weight is model.transformer.wte.weight and model.config.architectures == ["GPT2LMHeadModel"]
    adapted = peft.get_peft_model(tiny_lm("llama"), peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    torch.nn.utils.vector_to_parameters(ranks[0]["lora"]["weights"], adapted.parameters())
    saved, x = transformers.AutoModelForCausalLM.from_pretrained(directory / "saved_lora"), torch.arange(9)[None]
    torch.testing.assert_close(saved(x).logits, adapted(x).logits, atol=1e-4, rtol=1e-4)


def test_fsdp_outside_torchrun_is_refused(tmp_path):
    with pytest.raises(CorpusError, match="torchrun"):
        make_trainer(tmp_path, "plain", rows=1, fsdp=True)


if __name__ == "__main__":
    output_directory, world_size = Path(sys.argv[1]), sys.argv[2]
    output = (run_two_ranks if world_size == "2" else run_one_rank)(output_directory)
    torch.save(output, output_directory / f"{torch.distributed.get_rank()}-of-{world_size}.pt")
    leave()
