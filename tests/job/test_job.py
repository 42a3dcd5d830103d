"""`compactlm train`, `sample` and `eval` end to end."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import psutil
import pytest
import tiktoken
import torch
import transformers
from fastai.callback.core import Callback
from jobs import MAIN, TORCHRUN, fail_after_call, interrupt_job, list_files, load_weights, run_eval
from tiny_models import tiny_lm

from fastai_compactlm.all import Corpus, TrainBPE, build_corpus, evaluate_corpus, mix_corpora, write_corpus
from fastai_compactlm.core.files import lock_path
from fastai_compactlm.core.vocab import TokenByteCounter
from fastai_compactlm.encode.subwords import SPACE_SPLITTING_PATTERNS
from fastai_compactlm.integrations.fastai.step_fit import load_export
from fastai_compactlm.job import run as run_module
from fastai_compactlm.job.run import fit_job
from fastai_compactlm.job.settings import Job
from fastai_compactlm.job.setup import prepare_job
from fastai_compactlm.model.architectures import DEFAULT_MODEL_TYPE
from fastai_compactlm.train.saving import save_tokenizer

SUMS = [f"{n} and {n} make {2 * n}." for n in range(60)]
SMALL = "--model gpt --width 16 --layers 1 --seq-len 24".split()


def test_after_kill_9_the_same_command_ends_at_the_same_weights_and_so_does_torchrun(run, sums):
    def make_command(directory, bs=4):
        job = f"train sums {directory}/m.pkl --steps 40 --accumulate 2 --save-pretrained {directory}/hf"
        return [
            *job.split(),
            *SMALL[2:],
            "--log-dir",
            f"{directory}/log",
            "--eval-every",
            "10",
            *(["--bs", str(bs)] if bs else []),
        ]

    with subprocess.Popen([sys.executable, "-c", MAIN, *make_command("killed"), "--checkpoint-every", "1"]) as process:
        while not (Path("killed/m.pkl.checkpoint").exists() and Path("killed/.m.pkl.checkpoint.lock").exists()):
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    shutil.copytree("killed", "ranks", ignore=shutil.ignore_patterns("log"))
    assert run("sample", "killed/m.pkl.checkpoint", "7 and", "-n", 3).startswith("7 and")
    assert "another command, with --bs times the processes 4" in run(*make_command("killed", bs=2), fails=True)
    assert "another command, with --wd 0.1" in run(*make_command("killed"), "--wd", 0.5, fails=True)
    assert "Resumed" in run(*make_command("killed")) and "Resumed" not in run(*make_command("uninterrupted"))
    assert torch.equal(load_weights("killed/m.pkl"), load_weights("uninterrupted/m.pkl"))
    logs = [
        pd.read_csv(f"{name}/log/metrics.csv").drop(columns="tokens_per_second") for name in ("killed", "uninterrupted")
    ]
    pd.testing.assert_frame_equal(logs[0][["step", "tokens", "valid_loss"]], logs[1][["step", "tokens", "valid_loss"]])

    result = subprocess.run([*TORCHRUN, *make_command("ranks", bs=None)], capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-3000:]
    assert [result.stdout.count(word) for word in ("Resumed", "valid_loss", "Exported")] == [1, 1, 1]
    assert run_eval(run, "ranks/hf", "sums") == pytest.approx(run_eval(run, "uninterrupted/m.pkl", "sums"), rel=1e-2)
    for directory in ("killed", "ranks"):
        assert list_files(directory) == ["hf", "log", "m.pkl"] and list_files(f"{directory}/hf") == list_files(
            "uninterrupted/hf"
        )


def test_a_second_job_on_one_dest_says_that_it_waits(run, sums):
    command = [sys.executable, "-c", MAIN, "train", "sums", "m.pkl", "--steps", "1", *SMALL]
    with lock_path(Path("m.pkl"), ".m.pkl.job"):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        assert any(line.startswith("Waiting for another job") for line in process.stderr)
        assert not Path("m.pkl").exists()
    process.communicate()
    assert process.returncode == 0 and Path("m.pkl").exists()


def test_a_worker_exits_with_its_launcher(run, sums):
    worker = [sys.executable, "-c", MAIN, "train", "sums", "--steps", "1000000"]
    launch = [sys.executable, "-c", f"import subprocess; subprocess.run({worker})"]
    with subprocess.Popen(launch, env=os.environ | {"TORCHELASTIC_RUN_ID": "1"}) as launcher:
        while not (children := psutil.Process(launcher.pid).children()) or "libtorch" not in str(
            children[0].memory_maps()
        ):
            time.sleep(0.05)
        launcher.kill()
    for _ in range(100):
        if not children[0].is_running() or children[0].status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    children[0].kill()
    pytest.fail("the worker is still running")


@pytest.mark.parametrize("options", ["--model awd-lstm --seq-len 4 --bs 2", "--model base --lora --precision bf16"])
def test_dropout_and_adapters_resume_exactly(run, monkeypatch, options):
    corpus = build_corpus(SUMS[:20], "corpus", tok=None if "lstm" in options else "bytes")
    config = transformers.GPT2Config(vocab_size=len(corpus.vocab), n_embd=16, n_layer=1, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    monkeypatch.setattr("fastai.text.models.core._model_meta", make_small_lstm_configs())
    command = [*options.split(), "--steps", 6, "--checkpoint-every", 2]
    run("train", "corpus", "uninterrupted.pkl", *command)
    interrupt_job(run, "train", "corpus", "resumed.pkl", *command)
    assert run_eval(run, "resumed.pkl.checkpoint", "corpus")["loss"] > 0
    assert "after 4 steps" in run("train", "corpus", "resumed.pkl", *command)
    assert torch.equal(load_weights("resumed.pkl"), load_weights("uninterrupted.pkl"))
    run("train", "corpus", "more.pkl", "--model", "resumed.pkl", "--steps", 2, *["--lora"] * ("lora" in options))
    assert 0 < (load_weights("more.pkl") - load_weights("resumed.pkl")).abs().max() < 0.01


def test_a_job_continues_from_an_adapter_and_its_export_equals_its_directory(run, sums):
    tiny_lm("llama", vocab_size=256, tie_word_embeddings=True, eos_token_id=2).save_pretrained("base")
    config = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    adapted.save_pretrained("adapter")
    prepare_job(Job("base", seq_len=24, lora=True), sums).create_learner().export("peft.pkl")
    x = torch.tensor([list(sums[0])])
    for name, options in {"adapter": [], "peft.pkl": ["--lora", "--merge"]}.items():
        command = ["--model", name, *options, "--seq-len", 24, "--steps", 2, "--save-pretrained", "hf", "--force"]
        run("train", "sums", *command)
        exported, saved = load_export("export.pkl").model, transformers.AutoModelForCausalLM.from_pretrained("hf")
        assert type(exported) is type(saved) and saved.generation_config.eos_token_id == 255
        torch.testing.assert_close(saved(x).logits, exported.eval()(x).logits)
        if name == "adapter":
            assert 0 < (saved(x).logits - adapted(x).logits).norm() < 0.05 * adapted(x).logits.norm()


def test_a_job_keeps_its_order_when_its_corpus_moves(run, monkeypatch):
    corpus = write_corpus(np.random.default_rng(0).integers(1, 9, (2000, 101)), "local", ["xxeos", *"abcdefgh"])
    job = [
        "--model",
        "gpt",
        "--width",
        8,
        "--layers",
        1,
        "--seq-len",
        128,
        "--bs",
        2,
        "--tokens",
        "3k",
        "--checkpoint-every",
        2,
    ]
    remote = [corpus.path.as_uri(), *job, "--cache-dir", "cache", "--cache-limit", "40kB"]
    # A large corpus at a URL is shuffled by blocks.
    monkeypatch.setattr("fastai_compactlm.load.block_shuffle.SMALL_CORPUS_BYTES", 1000)
    run("train", *remote, "uninterrupted.pkl")
    run("train", "local", *job, "local.pkl")
    interrupt_job(run, "train", *remote, "moved.pkl")
    assert "after 4 steps" in run("train", "local", *job, "moved.pkl")
    assert torch.equal(load_weights("moved.pkl"), load_weights("uninterrupted.pkl"))
    assert not torch.equal(load_weights("local.pkl"), load_weights("uninterrupted.pkl"))


def make_small_lstm_configs():
    from fastai.text.models.core import _model_meta

    sizes = {"emb_sz": 8, "n_hid": 8}
    return {arch: meta | {"config_lm": meta["config_lm"] | sizes} for arch, meta in _model_meta.items()}


def test_a_job_that_was_killed_as_it_wrote_replaces_only_its_own_files(run, sums):
    command = ["train", "sums", *SMALL, "--steps", 2, "--save-pretrained"]
    with fail_after_call(run_module, "_write_outputs", 1):
        run(*command, "hf", fails=True)
    assert list_files() == ["export.pkl", "export.pkl.checkpoint", "hf", "sums"]
    Path("hf/.compactlm-staging/new").mkdir(parents=True)
    Path("hf/.compactlm-staging/new/.tmpD8qlpN").touch()
    assert "sums exists already" in run(*command, "sums", fails=True)
    run(*command, "hf")
    assert list_files() == ["export.pkl", "hf", "sums"] and "exists already" in run(*command, "hf", fails=True)
    assert not [name for name in list_files("hf") if name.startswith(".")]
    Path("export.pkl.checkpoint").write_bytes(b"not a checkpoint")
    assert "is damaged" in run(*command, "hf", "--force", fails=True)


class StepRecorder(Callback):
    order = 99

    def before_fit(self):
        self.n_targets, self.norms, self.dtypes = 0, [], set()

    def after_loss(self):
        self.n_targets += self.training * int((self.y != -100).sum())

    def before_step(self):
        self.norms.append(float(torch.nn.utils.get_total_norm([weight.grad for weight in self.model.parameters()])))


def run_fit(corpus, **options):
    job = Job("gpt", **{"width": 16, "layers": 1, "seq_len": 24, "bs": 2, "valid_pct": 0} | options)
    setup, recorder = prepare_job(job, corpus), StepRecorder()
    learn = setup.create_learner()
    learn.model.blocks[0].out.register_forward_hook(
        lambda *args: vars(recorder).get("dtypes", set()).add(args[2].dtype)
    )
    fit_job(learn, setup.job, [recorder])
    return learn, recorder


def test_budgets_precision_and_clipping(sums):
    learn, recorder = run_fit(sums, epochs=2, accumulate=5, clip=0)
    assert len(learn.dls.train) % 5 and recorder.n_targets == 2 * sums.n_tokens
    assert len(recorder.norms) == 2 * (len(learn.dls.train) // 5 + 1) and max(recorder.norms) > 1.1
    learn, recorder = run_fit(sums, tokens=sums.n_tokens * 3 // 2, clip=0.1)
    assert 0 <= recorder.n_targets - sums.n_tokens * 1.5 < 2 * 48 and max(recorder.norms) <= 0.1001
    assert recorder.dtypes == {torch.float32} and learn.recorder.lrs[-1] < learn.lr / 100
    learn, recorder = run_fit(sums, steps=7, accumulate=5, precision="bf16")
    assert len(recorder.norms) == 7 and torch.bfloat16 in recorder.dtypes and not torch.is_autocast_enabled("cpu")


def test_accumulation_is_a_larger_batch(sums):
    whole, parts = (run_fit(sums, epochs=1, bs=bs, accumulate=6 // bs, clip=0)[1] for bs in (6, 2))
    assert parts.norms[:1] == pytest.approx(whole.norms[:1]) and len(parts.norms) == len(whole.norms)
    assert parts.norms == pytest.approx(whole.norms, rel=1e-3)


def test_validation_is_on_the_corpus_given_or_on_a_subsample_for_a_short_job(run, sums):
    build_corpus(["zzz"] * 5, "other", vocab=sums.vocab)
    printed = run(
        "train", "sums", *SMALL, "--steps", 9, "--valid", Path("other").absolute().as_uri(), "--cache-dir", "c"
    )
    valid_loss = float(printed.splitlines()[-2].split()[2])
    assert f"on {sums.n_tokens:,} tokens" in printed
    assert load_export("export.pkl").final_record[1] == pytest.approx(valid_loss, abs=1e-4)
    assert valid_loss == pytest.approx(run_eval(run, "export.pkl", "other")["loss"], abs=1e-4)
    large = build_corpus(SUMS * 50, tok="bytes")
    short, long = (prepare_job(Job("gpt", **budget), large).dls for budget in ({"steps": 1}, {"epochs": 1}))
    assert (len(short.valid.corpus), len(long.valid.corpus)) == (64, 96)
    assert short.train.corpus.fingerprint == long.train.corpus.fingerprint


@pytest.mark.parametrize("tok", [TrainBPE(260), "bytes", None], ids=str)
def test_a_new_model_is_the_same_as_an_export_and_in_transformers(run, tok):
    Path("cats.txt").write_text("The cat sat on the mat.\n" * 30, encoding="utf-8")
    corpus = build_corpus("cats.txt", "corpus", tok=tok)
    run(
        "train",
        "corpus",
        "--width",
        32,
        "--layers",
        1,
        "--seq-len",
        48,
        "--steps",
        60,
        "--lr",
        0.01,
        "--save-pretrained",
        "hf",
    )
    model, ids = (
        transformers.AutoModelForCausalLM.from_pretrained("hf"),
        torch.tensor([[*corpus[0], corpus.vocab.eos_id]]),
    )
    assert (model.config.hidden_size, model.config.num_hidden_layers) == (32, 1)
    assert model.config.model_type == (DEFAULT_MODEL_TYPE if tok else "gpt2")
    for name in ("export.pkl", "hf"):
        for source in ("corpus", "cats.txt"):
            assert run_eval(run, name, source)["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
        assert run("sample", name, "The cat").replace(" .", ".") == "The cat sat on the mat.\n"
    if tok:
        written = transformers.pipeline("text-generation", "hf")("The cat", do_sample=False, max_new_tokens=30)
        assert written[0]["generated_text"] == "The cat sat on the mat."


@pytest.mark.parametrize("pattern", SPACE_SPLITTING_PATTERNS, ids=range(len(SPACE_SPLITTING_PATTERNS)))
def test_tiktoken_in_transformers(tmp_path, pattern):
    merged = [b"th", b"the", b" the", b"12", b"123", b"1234", b"34", b"  ", b" \n", b"\n\n", b"\n ", b"\xc3\xa9"]
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + merged)}
    encoding = tiktoken.Encoding("t", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 270})
    texts = ["the café's 1234567 <|endoftext|> 🙂", "a  \n b \n\n  the\n  \n", "x  \n\n \ny  "]
    corpus = build_corpus(texts, tok=encoding)
    save_tokenizer(corpus.vocab, tmp_path)
    tok = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tok(texts).input_ids == [list(text) for text in corpus] and tok.eos_token_id == 270
    assert [TokenByteCounter(corpus.vocab)(text.ids) for text in corpus] == [len(text.encode()) for text in texts]


def test_a_model_without_position_ids_trains_and_its_export_supplies_a_vocab(run, sums):
    transformers.BloomForCausalLM(
        transformers.BloomConfig(vocab_size=256, hidden_size=16, n_layer=1, n_head=2)
    ).save_pretrained("bloom")
    run("train", "sums", "packed.pkl", "--model", "bloom", "--seq-len", 16, "--steps", 2)
    run("train", "sums", "--model", "bloom", "--seq-len", 16, "--stream", "--steps", 2)
    assert not torch.equal(load_weights("packed.pkl"), load_weights("export.pkl"))
    Path("more.txt").write_text("1 and 1", encoding="utf-8")
    run("build", "more.txt", "more", "--vocab", "export.pkl")
    assert run_eval(run, "export.pkl", "more")["n_targets"] == 7
    assert "has no tokenizer" in run("eval", "bloom", "more.txt", fails=True)


def test_eval_gives_each_source_of_a_mix(run, sums, monkeypatch):
    run("train", "sums", *SMALL, "--steps", 20)
    parts = {"sums": sums, "\x1b[2J": build_corpus(["Quite other words, and more than fit a row."], vocab=sums.vocab)}
    write_corpus(mix_corpora(parts, [1, 1]), "mix")
    groups = run_eval(run, "export.pkl", Path("mix").absolute().as_uri(), "--by", "source", "--cache-dir", "c")[
        "groups"
    ]
    for name, part in parts.items():
        assert groups[name]["loss"] == pytest.approx(evaluate_corpus(load_export("export.pkl"), part).loss)
    assert re.search(r"\n\\x1b\[2J +\d", run("eval", "export.pkl", "mix", "--by", "source"))

    monkeypatch.setattr(sys, "stdin", io.StringIO("\x1b7 and\n"))
    assert run("sample", "export.pkl", "-", "-n", 0) == "\\x1b7 and\n"
    samples = [run("sample", "export.pkl", "7", "--top-k", 9, "--seed", seed, "-n", 30) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]


def test_only_answers_are_trained_on_and_scored(run):
    rows = [{"q": "".join(np.random.default_rng(n).choice([*"abcdefgh"], 8)) + "?", "a": "Yes."} for n in range(40)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"q": "x" * 40, "a": "No."}])), encoding="utf-8")
    columns = ["--prompt-col", "q", "--completion-col", "a"]
    run("build", "pairs.jsonl", "pairs", "--tok", "bytes", *columns)
    command = ["train", "pairs", *SMALL, "--steps", 60, "--lr", 0.03]
    assert re.search("1 of 41 examples .* --seq-len 44 .* --skip-long", run(*command, fails=True))
    assert "left out" in run(*command, "--skip-long")
    assert "--stride 12" in run("eval", "export.pkl", "pairs", fails=True)
    result = run_eval(run, "export.pkl", "pairs.jsonl", "--stride", 12, *columns)
    assert result["n_targets"] == 40 * 5 + 4 and result["loss"] < 0.5
    assert (
        evaluate_corpus(load_export("export.pkl"), build_corpus([rows[0]["q"]], vocab=Corpus("pairs").vocab)).loss > 5
    )


@pytest.mark.parametrize(
    "args, message",
    [
        ("train sums --model awd-lstm --width 8", "--width doesn't apply"),
        ("train sums --model some/name --layers 2", "--layers doesn't apply"),
        ("train sums --lora", "--lora doesn't apply"),
        ("train sums --lora-rank 4", "it is for --lora"),
        ("train sums --model awd-lstm --save-pretrained hf", "transformers has no AWD-LSTM"),
        ("train sums --model gpt --width 10 --heads 4", "multiple of --heads"),
        ("train sums --model lama", "llama"),
        ("train sums --model llama --lora", "--lora doesn't apply"),
        ("train sums --merge", "it is for --lora"),
        ("train sums --quantize 4bit", "it is for --lora"),
        ("train sums --model some/name --lora --quantize 4bit --merge", "--merge doesn't apply"),
        ("train sums --fsdp --log-dir log", "torchrun"),
        ("train sums --device cuda:99", "is not available"),
        ("train sums --model gpt --activation-checkpointing --log-dir log", "SmallGPT doesn't support it"),
        ("train sums --beta 0.2", "no preference pairs"),
        ("train sums --loss orpo --reference base", "uses no reference"),
        ("train sums --truncate --skip-long", "--skip-long doesn't apply"),
        ("train sums --valid-pct 0 --eval-every 5", "no validation set"),
        ("train sums --model gpt --steps 5 --warmup 5 --log-dir log", "warmup"),
        ("train sums --log-dir hf --save-pretrained hf", "--log-dir must be"),
        ("train sums --steps 5 --tokens 1M", "give one of them"),
        ("train sums --tokens lots", "such as 20000"),
        ("train sums --valid sums --valid-pct 0.2", "--valid-pct doesn't apply"),
        ("train sums --valid sums", "leaves none for training"),
        ("train sums --skip-long", "has no prompts"),
        ("train sums --cache-limit 1GB", "for a corpus at a URL"),
        ("train sums --lr 0", "above 0"),
        ("train sums --lr 1e30 --steps 9 --width 8 --model gpt", "loss is nan"),
        ("train sums --model gone.pkl", "No such file"),
        ("train sums s3://bucket/model.pkl", "is a URL"),
        ("train sums --save-pretrained sums", "exists already"),
        ("sample sums/manifest.json Hello", "not an exported learner"),
        ("sample m.pkl Hello --system Hi", "it is for --chat"),
        ("sample m.pkl Hello --seed 1", "nothing is sampled"),
        ("eval m.pkl sums --unit line", "--unit is for reading text"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(run, sums, args, message):
    assert re.fullmatch(f"compactlm: error: .*{message}.*", run(*args.split(), fails=True)) and list_files() == ["sums"]


def test_a_new_model_learns_conversations_and_answers_a_message(run):
    def make_chat(system, answer):
        contents = {"system": system, "user": "Who?", "assistant": answer}
        return json.dumps({"messages": [{"role": role, "content": content} for role, content in contents.items()]})

    turn = "{{ m.role[0] }}:{{ m.content }}<|end|>"
    tok = build_corpus(SUMS, tok=TrainBPE(258)).vocab.tokenizer.to_transformers()
    tok.add_tokens("<|end|>", special_tokens=True)
    tok.chat_template = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    tok.save_pretrained("tok")
    Path("chats.jsonl").write_text(
        "\n".join([make_chat("Cat", "Tom."), make_chat("Rat", "Jerry.")] * 20), encoding="utf-8"
    )
    run("build", "chats.jsonl", "chats", "--tok", "tok", "--chat-col", "messages")
    run(
        "train",
        "chats",
        "--width",
        32,
        "--seq-len",
        32,
        "--bs",
        4,
        "--steps",
        120,
        "--lr",
        0.01,
        "--save-pretrained",
        "hf",
    )
    for name in ("export.pkl", "hf"):
        answers = [run("sample", name, "Who?", "--chat", "--system", system) for system in ("Cat", "Rat")]
        result = run_eval(run, name, "chats.jsonl", "--chat-col", "messages")
        assert answers == ["Tom.\n", "Jerry.\n"] and result["loss"] < 0.1
        assert result["n_targets"] == result["n_bytes"] == 20 * (5 + 7)
