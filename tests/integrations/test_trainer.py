"""`causal_lm_trainer` against a plain loop in which each segment of a document goes through the model alone."""

import json
from copy import deepcopy
from itertools import pairwise

import numpy as np
import peft
import pytest
import torch
import transformers
from infer.test_conversation_generation import TEMPLATE, get_tokenizer, make_question
from safetensors.torch import load_file
from tiny_models import N_VOCAB, PlainLM, random_docs, tiny_lm
from torch.nn.functional import cross_entropy

from fastai_compactlm.all import (
    Corpus,
    CorpusError,
    PackedDataLoader,
    SmallGPT,
    Text,
    Vocab,
    build_corpus,
    causal_lm_trainer,
    write_corpus,
)
from fastai_compactlm.load import packed as packed_module
from fastai_compactlm.model.packed_model import get_logits

SEQ_LEN, RATE = 24, 0.1
VOCAB = Vocab(map(str, range(N_VOCAB)), eos="0")


def make_corpus(prompts=False, seed=0):
    """Nine rows of text that is cut, or examples of which unequal shares are learned."""
    docs = random_docs([5, 21, 9, 14, 3, 17, 11, 20, 8, 13, 19, 6, 22, 16], seed)
    texts = [Text(ids, VOCAB, np.arange(len(ids)) > len(ids) % 3 * 2 - 2 if prompts else None) for ids in docs]
    return write_corpus(texts, None)


def make_args(directory, **options):
    quiet = dict(use_cpu=True, disable_tqdm=True, report_to=[], save_strategy="no", dataloader_pin_memory=False)
    plain = dict(optim="sgd", learning_rate=RATE, lr_scheduler_type="constant", max_grad_norm=0, num_train_epochs=2)
    sizes = dict(per_device_train_batch_size=2, per_device_eval_batch_size=2)
    return transformers.TrainingArguments(str(directory), **quiet | plain | sizes | options)


def make_trainer(directory, model=None, corpus=None, keywords=None, **options):
    corpus, model = make_corpus() if corpus is None else corpus, model or tiny_lm("llama")
    placeholder = write_corpus([[1] * 200], None, corpus.vocab)  # `valid=corpus` would leave nothing to train on
    keywords = {"valid": placeholder, "seq_len": SEQ_LEN} | (keywords or {})
    trainer = causal_lm_trainer(model, corpus, make_args(directory, **options), **keywords)
    if keywords["valid"] is placeholder:
        trainer.eval_dataset = corpus
    return trainer


def flatten_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def compute_loss_alone(model, batch, smoothing=0.0):
    logits = []
    for x, pos in zip(*(part.as_subclass(torch.Tensor) for part in batch[:2]), strict=True):
        bounds = [*np.flatnonzero(pos == 0), len(x)]
        logits += [model(x[None, start:end]).logits[0] for start, end in pairwise(bounds)]
    y = batch[2].as_subclass(torch.Tensor).flatten()
    return cross_entropy(torch.cat(logits), y, label_smoothing=smoothing)


def run_plain_loop(model, corpus, rows=2, smoothing=0.0, n_steps=None, **options):
    loader = PackedDataLoader(corpus, rows, SEQ_LEN, **{"shuffle": True, "seed": 42} | options)
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for batch in [*loader, *loader][:n_steps]:
        loss = compute_loss_alone(model, batch, smoothing)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return flatten_weights(model), losses


def shifted_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch


ACCUMULATED = {"gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    "options, plain",
    [
        ({}, {}),
        (ACCUMULATED, {"rows": 4}),
        (ACCUMULATED | {"keywords": {"fast": False}}, {"rows": 4}),
        (ACCUMULATED | {"keywords": {"compute_loss_func": shifted_loss}}, {"rows": 4}),
        (ACCUMULATED | {"label_smoothing_factor": 0.2}, {"rows": 4, "smoothing": 0.2}),
        ({"activation_checkpointing": True}, {}),
        ({"seed": 1}, {"seed": 1}),
        ({"seed": 1, "data_seed": 2}, {"seed": 2}),
        ({"train_sampling_strategy": "sequential"}, {"shuffle": False}),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 4}, {"drop_last": True, "rows": 4}),
        ({"max_steps": 7}, {"n_steps": 7}),
    ],
    ids=lambda given: "-".join(given),
)
def test_arguments_act_as_in_a_run_plain_loop(tmp_path, options, plain):
    prompts = "keywords" not in options and "gradient_accumulation_steps" in options
    trainer = make_trainer(tmp_path, corpus=make_corpus(prompts), logging_steps=1, **options)
    trainer.train()
    expected, losses = run_plain_loop(tiny_lm("llama"), make_corpus(prompts), **plain)
    torch.testing.assert_close(flatten_weights(trainer.model), expected, atol=2e-5, rtol=1e-4)
    assert [line["loss"] for line in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=1e-4)


def test_it_is_a_trainer_of_fixed_rows_that_makes_no_logits(tmp_path):
    trainer, widths = make_trainer(tmp_path, dataloader_num_workers=1, num_train_epochs=1), []
    assert isinstance(trainer, transformers.Trainer)
    assert {batch["input_ids"].shape for batch in trainer.get_train_dataloader()} == {(2, SEQ_LEN)}
    trainer.model.register_forward_hook(lambda model, inputs, output: widths.append(output.logits.shape[-1]))
    trainer.train()
    assert widths[-4:] == [1] * 4


def lora():
    return peft.get_peft_model(tiny_lm("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}])
def test_peft(tmp_path, options):
    trainer = make_trainer(tmp_path, lora(), **options)
    trainer.train()
    torch.testing.assert_close(
        flatten_weights(trainer.model), run_plain_loop(lora(), make_corpus())[0], atol=2e-5, rtol=1e-4
    )


def test_bf16_computes_in_bf16_and_keeps_float32_weights(tmp_path):
    trainer, dtypes = make_trainer(tmp_path, tiny_lm("llama").bfloat16(), bf16=True, max_steps=2), []
    before = flatten_weights(trainer.model)
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    trainer.train()
    assert set(dtypes[-2:]) == {torch.bfloat16} and trainer.model.dtype == torch.float32
    expected, _ = run_plain_loop(tiny_lm("llama").bfloat16().float(), make_corpus(), n_steps=2)
    assert torch.cosine_similarity(flatten_weights(trainer.model) - before, expected - before, 0) > 0.99
    assert np.isfinite(trainer.evaluate()["eval_loss"])


def test_neftune_sees_whole_rows(tmp_path):
    trainer, shapes = make_trainer(tmp_path, neftune_noise_alpha=5, max_steps=2), []
    trainer.model.model.norm.register_forward_hook(lambda layer, inputs, output: shapes.append(output.shape[:2]))
    trainer.train()
    assert shapes[-1] == (2, SEQ_LEN)
    assert not torch.allclose(
        flatten_weights(trainer.model), run_plain_loop(tiny_lm("llama"), make_corpus(), n_steps=2)[0], atol=1e-4
    )


def test_tokens_are_counted_without_padding(tmp_path):
    corpus = make_corpus(prompts=True)
    trainer = make_trainer(tmp_path, corpus=corpus, include_num_input_tokens_seen="non_padding", num_train_epochs=1)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == corpus.n_tokens + len(corpus)


def whole_loss(corpus):
    return compute_loss_alone(tiny_lm("llama"), PackedDataLoader(corpus, 20, SEQ_LEN).one_batch()).item()


def test_evaluation_weights_every_target_alike(tmp_path):
    valid = {"text": make_corpus(seed=1), "examples": make_corpus(prompts=True, seed=1)}
    trainer = make_trainer(tmp_path, keywords={"valid": valid})
    metrics = trainer.evaluate()
    for name, corpus in valid.items():
        assert metrics[f"eval_{name}_loss"] == pytest.approx(whole_loss(corpus), abs=1e-5)
    assert trainer.predict(valid["text"]).metrics["test_loss"] == pytest.approx(metrics["eval_text_loss"], abs=1e-5)


@pytest.mark.parametrize("by_batch", [False, True])
def test_compute_metrics_meets_every_target(tmp_path, by_batch):
    losses = []

    def metrics(found, compute_result=True):
        logits, labels = torch.as_tensor(found.predictions)[:, :-1], torch.as_tensor(found.label_ids)[:, 1:]
        losses.extend(cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="none").tolist())
        return {"mean": np.mean(losses), "count": len(losses)} if compute_result else {}

    found = make_trainer(tmp_path, keywords={"compute_metrics": metrics}, batch_eval_metrics=by_batch).evaluate()
    assert found["eval_count"] == make_corpus().n_tokens
    assert [found["eval_mean"], found["eval_loss"]] == pytest.approx([whole_loss(make_corpus())] * 2, abs=1e-5)


SAVING = dict(save_strategy="steps", save_steps=1, optim="adamw_torch", learning_rate=1e-2, lr_scheduler_type="linear")


def small_gpt():
    torch.manual_seed(0)
    return SmallGPT(N_VOCAB, SEQ_LEN, width=16)


@pytest.mark.parametrize("make_model", [lambda: tiny_lm("gpt2"), lora, small_gpt])
def test_every_checkpoint_resumes_to_the_same_weights_and_replays_nothing(tmp_path, monkeypatch, make_model):
    options = SAVING | ACCUMULATED | {"eval_strategy": "steps", "eval_steps": 2}
    whole, gathered, gather = make_trainer(tmp_path, make_model(), **options), [], packed_module.gather_packed
    whole.train()
    assert whole.state.global_step == 6
    monkeypatch.setattr(
        packed_module, "gather_packed", lambda *args, **kwargs: gathered.append(1) or gather(*args, **kwargs)
    )
    for step, n_left in {1: 8, 3: 5, 6: 0}.items():
        gathered.clear()
        resumed = make_trainer(tmp_path / "again", make_model(), **options | {"eval_strategy": "no"})
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert torch.equal(flatten_weights(resumed.model), flatten_weights(whole.model)) and len(gathered) == n_left


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    make_trainer(directory := tmp_path_factory.mktemp("saved"), **SAVING, max_steps=2).train()
    return directory


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"corpus": make_corpus(seed=1)}, "another corpus"),
        ({"per_device_train_batch_size": 1}, "global batch"),
        (ACCUMULATED, "gradient_accumulation_steps=1, not 2"),
        ({"seed": 3}, "seed=42, not 3"),
        ({"keywords": {"seq_len": 30}}, "settings"),
    ],
)
def test_a_checkpoint_of_other_data_is_refused(saved, change, cause):
    options = SAVING | {"save_strategy": "no", "max_steps": 3} | change
    with pytest.raises(CorpusError, match=cause):
        make_trainer(saved, **options).train(resume_from_checkpoint=True)
    assert make_trainer(saved, **options, ignore_data_skip=True).train(resume_from_checkpoint=True).global_step == 3


def test_a_checkpoint_of_another_configuration_is_refused(saved):
    trainer = make_trainer(saved, tiny_lm("llama", rms_norm_eps=0.1), **SAVING)
    with pytest.raises(CorpusError, match="another model.config.rms_norm_eps"):
        trainer.train(resume_from_checkpoint=True)


def test_the_checkpoint_may_be_named_in_the_arguments(saved, tmp_path):
    trainer = make_trainer(tmp_path, **SAVING, max_steps=3, resume_from_checkpoint=str(saved / "checkpoint-2"))
    trainer.train()
    assert [directory.name for directory in tmp_path.iterdir()] == ["checkpoint-3"]
    assert json.loads((tmp_path / "checkpoint-3/compactlm_data.json").read_bytes())["step"] == 3


def test_a_checkpoint_without_an_optimizer_is_refused(tmp_path):
    make_trainer(tmp_path, **SAVING, max_steps=1, save_only_model=True).train()
    with pytest.raises(CorpusError, match="save_only_model"):
        make_trainer(tmp_path, **SAVING).train(resume_from_checkpoint=True)


def test_callbacks_and_the_best_model(tmp_path):
    options = SAVING | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    keywords = {"callbacks": [transformers.EarlyStoppingCallback(1, 100.0)], "valid": make_corpus(seed=1)}
    trainer = make_trainer(tmp_path, keywords=keywords, **options)
    assert trainer.train().global_step == 2
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


def test_weights_that_transformers_renames_are_resumed(tmp_path):
    whole, resumed = (make_trainer(tmp_path, tiny_lm("mixtral"), **SAVING, max_steps=2) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(whole.model)) and torch.equal(
        flatten_weights(loaded), flatten_weights(whole.model)
    )


def letters(tokens):
    return write_corpus([[1, 2]], None, Vocab(tokens, eos="a"))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"train_sampling_strategy": "group_by_length"}, "train_sampling_strategy"),
        ({"dataloader_num_workers": 1, "dataloader_persistent_workers": True}, "dataloader_persistent_workers"),
        ({"dataloader_in_order": False}, "dataloader_in_order"),
        ({"label_smoothing_factor": 0.1, "keywords": {"compute_loss_func": shifted_loss}}, "label_smoothing_factor"),
        ({"label_names": ["answers"]}, "label_names"),
        ({"keywords": {"data_collator": list}}, "unexpected keyword"),
        ({"keywords": {"seq_len": 500}}, "pass seq_len=400 or less"),
        ({"corpus": letters("abc"), "keywords": {"valid": letters("acb")}}, "different vocab"),
        ({"corpus": make_corpus(prompts=True), "keywords": {"seq_len": 16}}, "longer than a row"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 50}, "less than one full batch"),
    ],
)
def test_refusals(tmp_path, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make_trainer(tmp_path, **options | {"model": tiny_lm(options.get("model", "llama"))})


@pytest.mark.parametrize("kind, keywords", [("bloom", {}), ("llama", {"micro_batch_tokens": 12})])
def test_padded_rows_and_micro_batches_end_at_the_weights_of_the_run_plain_loop(tmp_path, kind, keywords):
    trainer, expected = make_trainer(tmp_path, tiny_lm(kind), keywords=keywords), tiny_lm(kind)
    trainer.train()
    run_plain_loop(expected, make_corpus())
    torch.testing.assert_close(flatten_weights(trainer.model), flatten_weights(expected), atol=1e-4, rtol=1e-4)


def test_accelerates_autocast_keeps_the_fused_loss(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which `bf16=True` sets for the whole process
    trainer, widths = make_trainer(tmp_path, bf16=True), []
    trainer.model.register_forward_hook(lambda _, given, output: widths.append(output.logits.shape[-1]))
    trainer.train()
    assert "_original_forward" in vars(trainer.model) and widths[-4:] == [1] * 4


def test_lora_and_precision_by_keyword(tmp_path):
    trainer, dtypes = make_trainer(tmp_path, keywords={"lora": 4, "precision": "bf16"}), []
    trainer.model.get_decoder().layers[0].mlp.register_forward_hook(
        lambda _, given, output: dtypes.append(output.dtype)
    )
    before = deepcopy(trainer.model.state_dict())
    trainer.train()
    changed = [name for name, weight in trainer.model.state_dict().items() if not torch.equal(weight, before[name])]
    assert len(changed) == 28 and all("lora" in name for name in changed) and dtypes[-1] == torch.bfloat16
    with pytest.raises(ValueError, match="contradicts"):
        make_trainer(tmp_path, keywords={"precision": "fp32"}, bf16=True)


def test_a_saved_model_has_the_tokenizer_of_its_corpus(tmp_path):
    corpus = build_corpus(["A cat sat."] * 4, tok="bytes")
    trainer = make_trainer(tmp_path, tiny_lm("llama", vocab_size=256), corpus, **SAVING, max_steps=1)
    trainer.train()
    trainer.save_model()
    for directory in (tmp_path, tmp_path / "checkpoint-1"):
        assert transformers.AutoTokenizer.from_pretrained(directory)("A cat sat.").input_ids == list(corpus[0])
    assert torch.equal(
        flatten_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), flatten_weights(trainer.model)
    )


def test_the_prefetch_factor_reaches_the_workers(tmp_path):
    loader = make_trainer(tmp_path, dataloader_num_workers=1, dataloader_prefetch_factor=5).get_train_dataloader()
    assert loader.iter_in_workers(range(3))._prefetch_factor == 5


def test_a_saved_model_and_a_checkpoint_replace_an_earlier_adapter_and_have_the_corpus_ids(tmp_path):
    directories = [tmp_path, tmp_path / "checkpoint-1"]
    for directory in directories:
        lora().save_pretrained(directory)
    corpus, model = build_corpus(["A cat sat."] * 4, tok="bytes"), tiny_lm("llama", vocab_size=256, eos_token_id=2)
    trainer = make_trainer(tmp_path, model.bfloat16(), corpus, **SAVING, max_steps=1, bf16=True)
    trainer.train()
    trainer.save_model()
    for directory in directories:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(directory)
        assert loaded.config.eos_token_id == loaded.generation_config.eos_token_id == 255
        assert torch.equal(flatten_weights(loaded), flatten_weights(model)) and not list(directory.glob("adapter*"))
        assert torch.equal(loaded.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    assert model.config.eos_token_id == 2 and (tmp_path / "training_args.bin").exists()


@pytest.mark.parametrize("make_model, merge", [(lora, None), (lora, False), (small_gpt, None)])
def test_save_model_gives_the_trained_logits(tmp_path, make_model, merge):
    options = {"activation_checkpointing": make_model is lora}
    trainer, x = make_trainer(tmp_path, make_model(), max_steps=1, **options), torch.tensor([[1, 2, 3]])
    trainer.train()
    trainer.save_model(merge=merge)
    actual = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(x).logits
    torch.testing.assert_close(actual, get_logits(trainer.model(x)), atol=1e-4, rtol=1e-4)
    assert (tmp_path / "adapter_config.json").exists() == (merge is False)


def test_a_plain_module_is_saved_as_its_state_dict(tmp_path):
    make_trainer(tmp_path, model := PlainLM()).save_model()
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


def test_an_incomplete_checkpoint_is_not_resumed(tmp_path):
    whole, resumed = (make_trainer(tmp_path, **SAVING, max_steps=2) for _ in range(2))
    whole.train()
    for name in ("trainer_state.json", "optimizer.pt"):
        (tmp_path / "checkpoint-2" / name).unlink()
    with pytest.raises(CorpusError, match="incomplete"):
        resumed.train(str(tmp_path / "checkpoint-2"))
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(whole.model))


def test_a_given_tokenizer_must_fit_the_corpus_and_is_saved_with_the_trained_template(tmp_path):
    tokenizer, chat = get_tokenizer(True), [*make_question("sky?"), {"role": "assistant", "content": "blue"}]
    corpus = build_corpus([chat], tok=tokenizer, chat_col="messages", chat_template=TEMPLATE, progress=False)
    given, model = deepcopy(tokenizer), tiny_lm("llama", vocab_size=len(tokenizer))
    given.chat_template, given.model_max_length = "another template", 77
    make_trainer(tmp_path, model, corpus, {"processing_class": given, "seq_len": 64}).save_model()
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (saved.chat_template, saved.model_max_length) == (TEMPLATE, 77)
    with pytest.raises(CorpusError, match="another vocab than processing_class"):
        make_trainer(tmp_path, model, build_corpus(["A cat."], tok="bytes"), {"processing_class": given})


def test_a_remote_run_keeps_its_order_in_another_cache(tmp_path):
    write_corpus(random_docs([100] * 2000), tmp_path / "corpus", VOCAB)

    def trainer(cache_limit):
        corpus = Corpus(f"file://{tmp_path}/corpus", tmp_path / cache_limit, cache_limit)
        return make_trainer(tmp_path, corpus=corpus, keywords={"valid": corpus[:2]}, **SAVING, max_steps=4)

    tight, roomy = trainer("30kB"), trainer("1GB")
    assert tight.get_train_dataloader().window == roomy.get_train_dataloader().window
    tight.train()
    roomy.train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(flatten_weights(tight.model), flatten_weights(roomy.model)) and tight.evaluate()["eval_loss"] > 0
