"""Write one sample of everything that a release can store into the working directory, with its expected contents.

This runs on the code of each release, to make `tests/frozen/releases`. The tests call the same functions to resume.
"""

import json
import pickle
import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai import optimizer
from fastai.text.all import (
    AWD_LSTM,
    Callback,
    CategoryBlock,
    ColReader,
    DataBlock,
    DataLoaders,
    Datasets,
    SentencePieceTokenizer,
    Tokenizer,
    WordTokenizer,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    set_seed,
    text_classifier_learner,
)
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import fastai_compactlm
from fastai_compactlm import all as compactlm
from fastai_compactlm.all import (
    CheckpointCallback,
    CompactNumericalize,
    CompactTextBlock,
    CompactTextDataLoaders,
    Corpus,
    PackedDataLoader,
    SmallGPT,
    StreamLMDataLoader,
    TokenBudgetDataLoader,
    TrainBPE,
    build_corpus,
    build_index,
    causal_lm_learner,
    embed_corpus,
)

IS_FIRST_RELEASE = fastai_compactlm.__version__ == "0.1.0"
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}
PROMPT = "The plot was"
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TORCH_ADAMW = torch.optim.AdamW
if fastai_compactlm.__version__ in ("0.1.0", "0.2.0"):  # they ran on fastai 2.8
    TORCH_ADAMW = partial(optimizer.OptimWrapper, opt=TORCH_ADAMW)


def make_reviews():
    rng, words = np.random.default_rng(0), {"neg": ["dull", "awful"], "pos": ["fine", "superb"]}
    labels = ["neg", "pos"] * 30
    texts = [f"The {rng.choice(['plot', 'cast'])} was {rng.choice(words[label])}. " * 2 for label in labels]
    return pd.DataFrame({"review": texts, "label": labels})


def make_sums(numbers):
    return [f"{n} and {n} make {2 * n}." for n in numbers]


def build_bytes():
    return build_corpus(make_reviews().review, tok="bytes", n_workers=0)


def make_hf_tokenizer():
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=CHAT_TEMPLATE)


def make_tiktoken_encoding():
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)} | {b"as": 256}
    return tiktoken.Encoding("tiny", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 257})


def make_gpt2(vocab_size):
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)  # releases draw their masks differently
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocab_size, **sizes, **dropout))


def make_lstm_learner(dls):
    return language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | TINY, pretrained=False)


def make_classifier(dls):
    return text_classifier_learner(dls, AWD_LSTM, config=awd_lstm_clas_config | TINY, pretrained=False)


def make_small_gpt_learner(dls):
    return causal_lm_learner(dls, SmallGPT(len(dls.vocab), 16, width=16, n_layers=1, n_heads=2))


def make_gpt2_learner(dls, **options):
    return causal_lm_learner(dls, make_gpt2(len(dls.vocab)), **options)


def make_lora_learner(dls):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return causal_lm_learner(dls, get_peft_model(make_gpt2(len(dls.vocab)), config))


FITS = {
    "lstm": make_lstm_learner,
    "gpt2": make_gpt2_learner,
    "wrapped_optimizer": partial(make_gpt2_learner, opt_func=TORCH_ADAMW),
    "lora": make_lora_learner,
}


def make_learners(directory):
    """Yield a name and a learner for each route to an export."""
    frame, make, small = make_reviews(), CompactTextDataLoaders, {"bs": 4, "seq_len": 16, "seed": 0}
    for number, row in enumerate(frame.itertuples()):
        (directory / "texts" / row.label).mkdir(parents=True, exist_ok=True)
        (directory / "texts" / row.label / f"{number}.txt").write_text(row.review, encoding="utf-8")
    frame.to_csv(directory / "labels.csv", index=False)
    words = build_corpus(frame, directory / "words", text_col="review", keep_cols=["label"], n_workers=0)
    bpe = build_corpus(frame.review, directory / "bpe", tok=TrainBPE(280), n_workers=0)
    building = small | {"n_workers": 0}
    blocks = (CompactTextBlock.from_df("review", n_workers=0), CategoryBlock)
    numbered = Datasets(list(frame.review), [[Tokenizer(WordTokenizer()), CompactNumericalize()]])
    texts = directory / "texts"
    yield "lm_df", make_lstm_learner(make.from_df(frame, is_lm=True, **building))
    yield "lm_folder", make_lstm_learner(make.from_folder(texts, is_lm=True, valid_pct=0.2, **building))
    yield "lm_corpus", make_lstm_learner(make.from_corpus(words, **small))
    yield "lm_plain", make_lstm_learner(DataLoaders(*(StreamLMDataLoader(view, bs=4) for view in words.split())))
    yield "lm_numericalize", make_lstm_learner(numbered.dataloaders(dl_type=StreamLMDataLoader, bs=4))
    sentencepiece = SentencePieceTokenizer(vocab_sz=32, cache_dir=directory / "sentencepiece")
    yield "lm_sentencepiece", make_lstm_learner(make.from_df(frame, is_lm=True, tok_tfm=sentencepiece, **building))
    yield "classifier_csv", make_classifier(make.from_csv(directory, text_vocab=words.vocab, **building))
    yield "classifier_folder", make_classifier(make.from_folder(texts, valid_pct=0.2, **building))
    yield "classifier_budget", make_classifier(make.from_corpus(words, label_col="label", max_tokens=99))
    yield "classifier_bytes", make_classifier(make.from_df(frame, tok_tfm="bytes", **building))
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("label"))
    yield "classifier_block", make_classifier(block.dataloaders(frame, bs=4))
    yield "small_gpt_words", make_small_gpt_learner(make.from_corpus(words, packed=True, **small))
    yield "small_gpt_function", make_small_gpt_learner(make.from_df(frame, packed=True, tok_tfm=str.split, **building))
    yield "small_gpt_plain", make_small_gpt_learner(DataLoaders(*(PackedDataLoader(v, 4, 16) for v in bpe.split())))
    yield "gpt2_corpus", make_gpt2_learner(make.from_corpus(bpe, packed=True, **small))
    yield "gpt2_df", make_gpt2_learner(make.from_df(frame, is_lm=True, tok_tfm=TrainBPE(280), **building))
    for name in ("wrapped_optimizer", "lora"):
        yield f"gpt2_{name}", FITS[name](make.from_corpus(bpe, packed=True, **small))
    for name, tok in (("hf", make_hf_tokenizer()), ("tiktoken", make_tiktoken_encoding())):
        yield f"gpt2_{name}", make_gpt2_learner(make.from_df(frame, packed=True, tok_tfm=tok, **building))


def predict(name, learn):
    set_seed(0)
    with learn.no_bar():
        return learn.predict(PROMPT)[2].tolist() if "classifier" in name else learn.predict(PROMPT, 4)


def flatten_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def write_json(name, value):
    Path(name).write_text(json.dumps(value), encoding="utf-8")


def store_exports():
    predictions = {}
    for name, learn in make_learners(Path("data")):
        learn.path = Path()
        if name == "gpt2_corpus":
            learn.add_cb(CheckpointCallback())
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
        learn.export(f"{name}.pkl")
        predictions[name] = predict(name, learn)
        if name.endswith(("_df", "_csv", "_corpus", "_plain")):  # `predict` leaves an encoder on the loader
            learn.export(f"{name}_used.pkl")
            predictions[f"{name}_used"] = predictions[name]
    shutil.rmtree("data")
    write_json("predictions.json", predictions)


class Interrupt(Callback):
    def after_batch(self):
        if self.train_iter == 20:
            raise InterruptedError("simulated crash")


def make_fit_learner(name, directory):
    set_seed(0)
    return FITS[name](CompactTextDataLoaders.from_corpus(build_bytes(), 0.1, 0, 8, 16, name != "lstm", path=directory))


def run_fit(learn, *cbs):
    """Return the weights after two epochs."""
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 1e-2, cbs=list(cbs))
    return flatten_weights(learn.model)


def store_checkpoints():
    for name in FITS:
        learn = make_fit_learner(name, f"finished-{name}")
        weights = {"finished": run_fit(learn, CheckpointCallback(every=8))}
        learn.save("saved")
        set_seed(1)
        learn = make_fit_learner(name, f"finished-{name}").load("saved", weights_only=False)
        weights["continued"] = run_fit(learn)
        torch.save(weights, f"{name}.pt")
        with suppress(InterruptedError):
            run_fit(make_fit_learner(name, f"interrupted-{name}"), CheckpointCallback(every=8), Interrupt())


def build_pairs(dest, numbers, **options):
    rows = [{"p": f"Q{number}?", "c": f" A{number}"} for number in numbers]
    return build_corpus(rows, dest, tok="bytes", prompt_col="p", completion_col="c", n_workers=0, **options)


def describe_corpus(corpus):
    """Return what every release can read of `corpus`, as JSON values."""
    return {
        "vocab": list(corpus.vocab),
        "ids": [text.ids.tolist() for text in corpus],
        "texts": [text.text for text in corpus],
        "columns": {name: corpus.column(name).tolist() for name in corpus.columns},
        "targets": sorted(int(id) for _, _, y in PackedDataLoader(corpus, 1, 128) for id in y.flatten() if id >= 0),
        "fingerprint": corpus.fingerprint,
        "valid": [text.text for text in corpus.split(0.25, seed=1)[1]],
    }


def store_corpora():
    build = partial(build_corpus, n_workers=0)
    frame = pd.DataFrame({"text": make_sums(range(40)), "parity": [0, 1] * 20})
    build(frame, "words", keep_cols=["parity"], min_freq=1, shard_size=100)
    build(frame, "compressed", tok=TrainBPE(270), compress=True)
    build(frame, "hf", tok=make_hf_tokenizer())
    build(frame, "tiktoken", tok=make_tiktoken_encoding())
    build(frame, "bytes", tok="bytes")
    build(frame, "appended", tok="bytes")
    build(make_sums(range(40, 60)), "appended", tok="bytes", append=True)
    build_pairs("pairs", range(3))
    build_pairs("pairs", [3, 4], append=True)
    compactlm.write_corpus(Corpus("bytes")[::2], "written", Corpus("bytes").vocab)
    if not IS_FIRST_RELEASE:
        turns = [[("user", f"{n} and {n}?"), ("assistant", f"{2 * n}")] for n in range(8)]
        chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
        build(chats, "chats", tok=make_hf_tokenizer(), chat_col="messages")
        compactlm.write_corpus(compactlm.mix_corpora([Corpus("bytes"), Corpus("pairs")], [0.7, 0.3]), "mix")
    write_json("expected.json", {path.name: describe_corpus(Corpus(path)) for path in Path().glob("*/")})
    in_memory = build(frame, tok="bytes")
    Path("view.pkl").write_bytes(pickle.dumps((in_memory[5:9], in_memory[3], in_memory.vocab)))


def make_loaders():
    corpus = build_corpus(make_sums(range(200)), tok="bytes", n_workers=0).split(0.1, seed=0)[0]
    kinds = {"stream": partial(StreamLMDataLoader, bs=2, seq_len=16)}
    for strategy in ("fill", "concat", "whole"):
        kinds[strategy] = partial(PackedDataLoader, bs=2, seq_len=64, strategy=strategy)
    if not IS_FIRST_RELEASE:
        kinds["budget"] = partial(TokenBudgetDataLoader, max_tokens=128)
        kinds |= {f"{name}_window": partial(kinds[name], shuffle_window=1024) for name in ("stream", "fill", "budget")}
    return {name: make(corpus, shuffle=True, seed=3) for name, make in kinds.items()}


def take_batches(batches):
    return [batch[0].tolist() for batch in islice(batches, 3)]


def store_states():
    states = {}
    for name, loader in make_loaders().items():
        loader.set_epoch(1)
        take_batches(batches := iter(loader))
        states[name] = {"state": loader.state_dict(), "batches": take_batches(batches)}
    write_json("expected.json", states)


def embed(dest):
    set_seed(0)
    corpus = build_bytes()
    config = GPT2Config(vocab_size=len(corpus.vocab), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return embed_corpus(GPT2LMHeadModel(config).transformer, corpus, dest, progress=False)


def store_vectors():
    embed("vectors.npy")
    vectors = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
    for name, exact in (("exact", True), ("lists", False)):
        np.save(f"{name}.npy", build_index(vectors, name, exact=exact).search(np.eye(8), 5)[1])


def make_job_arguments(name, model):
    sizes = "--width 16 --layers 1" if model == "gpt" else "--model base --lora --lora-rank 2"
    return f"train sums {name}-{model}.pkl {sizes} --seq-len 24 --bs 4 --steps 12 --checkpoint-every 2".split()


INTERRUPTED_JOB = """
import os
from fastai_compactlm.cli import main
from fastai_compactlm.job.run import JobCheckpoint

write = JobCheckpoint.write
JobCheckpoint.write = lambda self: (write(self), self.n_steps == 6 and os._exit(0))
main()
"""


def store_jobs():
    """Store `compactlm train`'s exports, its transformers directory, and its checkpoints after step 6."""
    build_corpus(make_sums(range(60)), "sums", tok="bytes", n_workers=0)
    run = partial(subprocess.run, check=True)
    command = [sys.executable, "-c", "from fastai_compactlm.cli import main; main()"]
    for model, options in (("gpt", ["--save-pretrained", "base"]), ("lora", [])):
        run([*command, *make_job_arguments("finished", model), *options])
        run([sys.executable, "-c", INTERRUPTED_JOB, *make_job_arguments("interrupted", model)])


def run_trainer(directory, **options):
    from transformers import TrainingArguments

    set_seed(0)
    args = TrainingArguments(directory, per_device_train_batch_size=2, max_steps=6, save_steps=3, learning_rate=1e-2)
    trainer = compactlm.causal_lm_trainer(make_gpt2(256), build_bytes(), args, seq_len=16)
    trainer.train(**options)
    return flatten_weights(trainer.model)


def prepare_with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator()
    return accelerator, accelerator.prepare(PackedDataLoader(build_bytes(), 2, 16, shuffle=True))


def run_lightning(max_steps, checkpoint=None):
    """Return the trainer, and the batches that it took."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.batches.append(batch[0].tolist())
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer, module = lightning.Trainer(max_steps=max_steps, accelerator="cpu", **options), Module()
    trainer.fit(module, PackedDataLoader(build_bytes(), 2, 16, shuffle=True), ckpt_path=checkpoint)
    return trainer, module.batches


def store_trainers():
    torch.save(run_trainer("trainer"), "trainer.pt")
    shutil.rmtree("trainer/checkpoint-6")
    accelerator, loader = prepare_with_accelerate()
    take_batches(batches := iter(loader))
    accelerator.save_state("accelerate")
    expected = {"accelerate": take_batches(batches)}
    run_lightning(3)[0].save_checkpoint("lightning.ckpt")
    write_json("expected.json", expected | {"lightning": run_lightning(6, "lightning.ckpt")[1]})


if __name__ == "__main__":
    sections = [store_corpora, store_states, store_exports, store_checkpoints, store_vectors]
    for store in sections if IS_FIRST_RELEASE else [*sections, store_jobs, store_trainers]:
        (directory := Path(store.__name__.removeprefix("store_"))).mkdir()
        with chdir(directory):
            store()
