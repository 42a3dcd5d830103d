"""The fast step's loss and gradients are those of each document run alone."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from flash_kernels import attend_segments, use_flash_kernels
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import N_VOCAB, PlainLM, random_docs, scores_alone, tiny_lm
from torch import nn
from torch.nn.functional import cross_entropy

from fastai_compactlm.all import PackCollator, SmallGPT
from fastai_compactlm.model.micro_batches import Documents, plan_flat
from fastai_compactlm.model.packed_model import get_logits
from fastai_compactlm.train import step as step_module
from fastai_compactlm.train.step import StepOptions, TrainingStep

FAMILIES = [
    "gpt2",
    "llama",
    "qwen2",
    "qwen3",
    "mistral",
    "gemma2",
    "gemma3_text",
    "granite",
    "cohere",
    "mixtral",
    "opt",
]


def make_examples():
    """Prefixes shared at two depths, longer than the sliding windows, a repeated example, and plain documents."""
    system, question, *rest = random_docs([25, 10, 4, 9, 7, 30, 2, 1, 13])
    pairs = [(system + question, rest[0]), (system + question, rest[1]), (system, rest[2]), (system, rest[2])]
    pairs += [([], doc) for doc in [*rest[3:], system + rest[0]]]
    return [{"input_ids": a + b + [0], "labels": [-100] * len(a) + b + [0]} for a, b in pairs]


def collate_docs(docs, seq_len=64):
    return PackCollator(0, seq_len, strategy="whole", ends_in_eos=True)(docs)


def compute_loss_alone(model, docs):
    total = n_targets = n_right = 0
    for doc in docs:
        x, labels = torch.tensor([doc["input_ids"]]), torch.tensor(doc["labels"][1:])
        logits = get_logits(model(x, torch.arange(x.shape[1])[None]) if isinstance(model, PlainLM) else model(x))[
            0, :-1
        ]
        total, n_targets = total + cross_entropy(logits, labels, reduction="sum"), n_targets + (labels >= 0).sum()
        n_right += (logits.argmax(1) == labels).sum()
    return total / n_targets, n_right / n_targets


def compute_gradients(loss, model):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same(actual, expected, model, tolerance=1e-4, step=None):
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance)
    with step.backward_context() if step else nullcontext():
        actual = compute_gradients(actual, model)
    expected = compute_gradients(expected, model)
    assert actual.keys() == expected.keys() and expected
    floor = 1e-2 * tolerance * max(gradient.norm() for gradient in expected.values())  # some are zero but for rounding
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * gradient.norm() + floor, name


def make_step(model, size=None, **options):
    return TrainingStep(model, StepOptions(micro_batch_tokens=size, **options))


def run_step(step, docs, **options):
    return step.compute_loss(*(tensor.numpy() for tensor in collate_docs(docs)), **options)


def assert_step_is_exact(step, docs, tolerance=1e-4, **options):
    """Compare the fused loss, and the loss of the full logits, with each document alone."""
    model, (x, pos, y) = step.model, collate_docs(docs)
    assert_same(run_step(step, docs, **options).loss, compute_loss_alone(model, docs)[0], model, tolerance, step)
    loss = cross_entropy(step.compute_logits(x, pos, y)[0].flatten(0, 1), y.flatten())
    assert_same(loss, compute_loss_alone(model, docs)[0], model, tolerance, step)


@pytest.fixture(params=[None, 45], ids=["one micro-batch", "several"])
def size(request):
    return request.param


@pytest.mark.parametrize("kind", [*FAMILIES, "small"])
def test_every_fast_path_applies_and_is_exact(kind, size):
    model, docs = SmallGPT(N_VOCAB, 64, width=16) if kind == "small" else tiny_lm(kind), make_examples()
    step = make_step(model, size)
    assert (
        step.capabilities.max_varlen_length == np.inf and step.capabilities.head and step.capabilities.supports_aliases
    )
    assert run_step(step, docs, compute_accuracy=True).accuracy.item() == pytest.approx(
        compute_loss_alone(model, docs)[1].item()
    )
    assert_step_is_exact(step, docs)


@pytest.mark.parametrize("kind", ["bloom", "mamba", "lfm2", "qwen3_5_text"])
def test_a_model_that_would_leak_is_exact_in_padded_rows(kind, size):
    step = make_step(tiny_lm(kind), size)
    assert not step.capabilities.isolates_documents and step.capabilities.head
    assert_step_is_exact(step, make_examples())


@pytest.mark.parametrize("kind", ["doge", "phi3"])
def test_a_model_whose_logits_depend_on_the_rows_length_is_exact_beyond_that_limit(kind):
    model, docs = tiny_lm(kind), random_docs([14, 17, 20, 28, 33, 36])
    x, y = np.concatenate([ids[:-1] for ids in docs]), np.concatenate([ids[1:] for ids in docs])
    actual = make_step(model).packed.score_targets(x, y, np.array([len(ids) - 1 for ids in docs]))
    expected = torch.cat([scores_alone(model, ids[:1], ids[1:]) for ids in docs])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


class HoldsItsWeight(PlainLM):
    def __init__(self):
        super().__init__()
        self.held = [self.mix.bias]

    def forward(self, x, pos):
        return self.head(self.states(x, pos) + self.held[0])


class BendsItsLogits(PlainLM):
    def forward(self, x, pos):
        return super().forward(x, pos).flip(-1)


@pytest.mark.parametrize(
    "make, flat, chunked",
    [
        (lambda: tiny_lm("doge", keep_window_size=64), False, True),
        (PlainLM, False, True),
        (BendsItsLogits, False, False),
        (HoldsItsWeight, False, True),
        (lambda: add_random_lora(tiny_lm("llama"), target_modules=["q_proj", "lm_head"]), True, False),
    ],
)
def test_a_fast_path_that_does_not_apply_is_dropped(make, flat, chunked, size):
    step = make_step(make().eval(), size)
    assert (step.capabilities.max_varlen_length > 0, step.capabilities.head is not None) == (flat, chunked)
    assert_step_is_exact(step, make_examples())


def add_random_lora(model, **options):
    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("lora", [None, {}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}])
def test_lora_and_gradient_checkpointing(lora, reentrant, size):
    model, docs = tiny_lm("llama"), make_examples()
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model = (model if lora is None else add_random_lora(model, **lora)).train()
    step = make_step(model, size)
    assert step.capabilities.max_varlen_length and step.capabilities.head
    assert_step_is_exact(step, docs)


@pytest.mark.parametrize("is_flat", [True, False])
def test_the_routers_loss_is_that_of_the_documents_without_padding(size, is_flat):
    model, docs = tiny_lm("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), make_examples()

    def padded_loss():
        pad = lambda rows, value: nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)  # noqa: E731
        x, labels = pad([doc["input_ids"] for doc in docs], -1), pad([doc["labels"] for doc in docs], -100)
        return model(x.clamp(min=0), attention_mask=(x >= 0).long(), labels=labels).loss

    step, (x, pos, y) = make_step(model, size), collate_docs(docs)
    if not is_flat:
        step.packed.capabilities = replace(step.capabilities, isolates_documents=False, max_varlen_length=0)
    result = run_step(step, docs)
    assert result.router_loss > 0.5
    assert_same(result.loss, padded_loss(), model)
    logits, router_loss = step.compute_logits(x, pos, y)
    assert_same(cross_entropy(logits.flatten(0, 1), y.flatten()) + router_loss, padded_loss(), model)


@pytest.mark.parametrize("dtype, scale", [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3_text"])
def test_in_16_bits_with_one_kernel_call_for_each_layer(kind, dtype, scale, size):
    model, docs, dtypes = tiny_lm(kind, scale=0.05), make_examples(), set()
    step = make_step(model, size)
    step.dtype = dtype
    with use_flash_kernels() as calls:
        assert_step_is_exact(step, docs, 0.05, loss_scale=scale)
        assert step.compute_logits(*collate_docs(docs))[0].dtype == torch.float32
        calls.clear()
        with model.model.layers[0].mlp.register_forward_hook(lambda layer, given, output: dtypes.add(output.dtype)):
            assert run_step(step, docs).loss.dtype == torch.float32
    assert dtypes == {dtype} and max(calls, default=0) <= (size or np.inf)
    assert size or len(calls) == (0 if kind == "gemma2" else 2)  # the kernel has no soft cap


def test_a_kernel_that_is_wrong_for_this_model_is_dropped(capsys):
    def attend(query, *args):  # right at the head size of the general check
        return attend_segments(query, *args) * (1 if query.shape[2] == 64 else -1)

    step = make_step(tiny_lm("llama", scale=0.1))
    step.dtype = torch.bfloat16
    with use_flash_kernels(attend):
        assert_step_is_exact(step, make_examples(), 0.05)
    assert "without varlen_attn" in capsys.readouterr().err


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are compiled, by everything but Inductor, which takes a minute."""
    graphs, compile_function = [], torch.compile

    def compile_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: compile_function(function, backend=compile_graph, **rest)
    )
    return graphs


@pytest.mark.parametrize(
    "kind, dtype", [("small", "float32"), ("gpt2", "float32"), ("small", "bfloat16"), ("lora", "bfloat16")]
)
def test_blocks_share_one_graph_that_no_later_batch_recompiles(kind, dtype, graphs, capsys):
    model = (
        SmallGPT(N_VOCAB, 64, width=32) if kind == "small" else tiny_lm("llama" if kind == "lora" else kind, scale=0.05)
    )
    if kind == "lora":
        model.activation_checkpointing_enable()
    step, rng = (
        make_step(model := (add_random_lora(model) if kind == "lora" else model).train(), compile=True),
        np.random.default_rng(0),
    )
    step.dtype = getattr(torch, dtype)
    with use_flash_kernels():
        loss = run_step(step, make_examples()).loss
        if kind != "gpt2":  # which has dropout
            assert_same(
                loss, compute_loss_alone(model, make_examples())[0], model, 1e-4 if dtype == "float32" else 0.05, step
            )
        graph_count = len(graphs)  # a block and the loss, each of which Dynamo may trace twice
        for seed in range(12):
            docs = [{"input_ids": [*ids, 0]} for ids in random_docs(rng.integers(2, 60, rng.integers(1, 9)), seed)]
            loss = run_step(step, docs + make_examples()[: seed % 4]).loss
            with step.backward_context():
                loss.backward()
    assert (
        2 <= len(graphs) == graph_count <= 4
        and step.compiled_blocks
        and capsys.readouterr().err.count("Compiling") == 1
    )
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("cause", ["no compiler", "other gradients", "graph break", "no stack of blocks"])
def test_a_failed_compilation_means_eager_and_one_line(cause, monkeypatch, capsys):
    def compile_graph(graph, inputs):
        if cause == "no compiler":
            raise FileNotFoundError("no compiler")
        return lambda *args: [2 * output for output in graph(*args)]

    torch.compiler.reset()
    model, compile_function = tiny_lm("bloom" if cause == "no stack of blocks" else "llama"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **rest: compile_function(function, backend=compile_graph, **rest)
    )
    if cause == "graph break":
        model.model.layers[0].mlp.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    assert_step_is_exact(make_step(model, compile=True), make_examples())
    [line] = [line for line in capsys.readouterr().err.splitlines() if "without" in line]
    assert line.startswith("Training without compilation") and cause in line.replace("graph_break", "graph break")


def test_auto_compiles_only_a_long_run():
    with torch.device("meta"):
        model = tiny_lm("llama", hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
    for device, token_count, step_counts in [("cpu", 2048, (3, 3000)), ("cuda", 16384, (100, 10000))]:
        decisions = [
            step_module.is_worth_compiling(model, token_count, count, torch.device(device)) for count in step_counts
        ]
        assert decisions == [False, True]


@pytest.mark.parametrize("kind", ["llama", "small"])
def test_a_model_that_the_user_compiled_is_not_compiled_for_each_batch(kind):
    torch.compiler.reset()
    graphs, docs = [], make_examples()
    model = SmallGPT(N_VOCAB, 64, width=16) if kind == "small" else tiny_lm(kind)
    step = make_step(torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True))
    assert step.capabilities.max_varlen_length and step.capabilities.head and not graphs
    for count in range(4, len(docs)):
        assert_same(run_step(step, docs[:count]).loss, compute_loss_alone(model, docs[:count])[0], model)
    assert 1 <= len(graphs) <= 2


def test_a_step_reads_nothing_back_from_the_device(size, monkeypatch):
    """A tensor on the meta device has no values, so any read of one raises."""
    step = make_step(model := tiny_lm("llama", scale=0.05), size)
    step.packed = type(step.packed)(model.to("meta", torch.bfloat16), step.capabilities)
    step.packed.weight, step.is_verified = model.lm_head.weight, True
    monkeypatch.setattr("fastai_compactlm.model.packed_model.is_varlen_supported", lambda *args: True)
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *args: False)
    run_step(step, make_examples(), compute_accuracy=True).loss.backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


def test_ddp_inside_a_compiled_wrapper_is_called_once_for_each_batch(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model := tiny_lm("llama"), find_unused_parameters=True)
        step, (x, pos, y) = make_step(torch.compile(wrapped, backend="eager"), 45), collate_docs(make_examples())
        assert make_step(wrapped).has_fused_loss and not step.has_fused_loss
        with torch.compiler.set_stance("force_eager"):
            loss = cross_entropy(step.compute_logits(x, pos, y)[0].flatten(0, 1), y.flatten())
        assert_same(loss, compute_loss_alone(model, make_examples())[0], model)
    finally:
        torch.distributed.destroy_process_group()


def test_a_batch_that_runs_out_of_memory_is_split(capsys):
    def limit_memory(module, inputs):
        if torch.is_grad_enabled() and inputs[0].numel() > 50:
            raise torch.OutOfMemoryError

    step = make_step(model := tiny_lm("llama"))
    model.model.embed_tokens.register_forward_pre_hook(limit_memory)
    assert_same(run_step(step, make_examples()).loss, compute_loss_alone(model, make_examples())[0], model)
    assert "micro_batch_tokens=" in capsys.readouterr().err
    with pytest.raises(torch.OutOfMemoryError):
        run_step(step, [{"input_ids": [*range(1, 60), 0]}])


def test_rows_that_begin_inside_a_document_keep_their_positions():
    step, (x, pos, y) = make_step(model := tiny_lm("gpt2")), (tensor[:, 5:] for tensor in collate_docs(make_examples()))
    expected = cross_entropy(model(x, position_ids=pos, use_cache=False).logits.flatten(0, 1), y.flatten())
    assert_same(step.compute_loss(x.numpy(), pos.numpy(), y.numpy()).loss, expected, model)


def test_each_distinct_token_is_computed_once_and_the_model_is_unchanged(size):
    model, docs, token_counts = tiny_lm("llama"), make_examples(), []
    step, before = make_step(model, size), [(dict(vars(part)), dict(part._parameters)) for part in model.modules()]
    config = dict(vars(model.config))
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, given: token_counts.append(given[0].numel())):
        run_step(step, docs).loss.backward()
    prefixes = {tuple(doc["input_ids"][:n]) for doc in docs for n in range(1, len(doc["input_ids"]))}
    assert max(token_counts) <= size if size else token_counts == [len(prefixes)]
    assert vars(model.config) == config
    for part, (attributes, weights) in zip(model.modules(), before, strict=True):
        assert vars(part).keys() == attributes.keys()
        assert all(part._parameters[name] is weight for name, weight in weights.items())


def test_a_gradient_hook_runs_once_on_the_whole_gradient(size):
    model, docs = tiny_lm("llama"), make_examples()
    model.model.norm.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * 3)
    assert_same(run_step(make_step(model, size), docs).loss, compute_loss_alone(model, docs)[0], model)


def test_a_batch_without_targets_gives_every_weight_a_gradient_of_zero():
    model, (x, pos, y) = tiny_lm("llama"), collate_docs(make_examples())
    actual = compute_gradients(make_step(model).compute_loss(x.numpy(), pos.numpy(), y.fill_(-100).numpy()).loss, model)
    assert len(actual) == len(list(model.parameters())) and not any(gradient.any() for gradient in actual.values())


def plan_docs(docs, seq_len, target_size, max_size=np.inf):
    x, pos, y = (tensor.numpy().ravel() for tensor in collate_docs(docs, seq_len))
    return plan_flat(Documents.from_starts(x, y, np.flatnonzero(pos == 0)), target_size, max_size)


@given(st.integers(0, 10**6), st.sampled_from([1, 30, 300, np.inf]))
def test_micro_batches_hold_each_target_once_behind_its_own_past(seed, size):
    rng = np.random.default_rng(seed)
    stems = [rng.integers(1, 3, rng.integers(20)).tolist() for _ in range(3)]
    ids = [[*stems[rng.integers(3)], *rng.integers(1, 3, rng.integers(6)).tolist(), 0] for _ in range(12)]
    docs = [{"input_ids": doc, "labels": np.where(rng.random(len(doc)) < 0.4, doc, -100).tolist()} for doc in ids]
    expected = [
        doc["input_ids"][: n + 1] for doc in docs for n in range(1, len(doc["labels"])) if doc["labels"][n] >= 0
    ]
    actual = []
    for part in plan_docs(docs, 32, size, size):
        pasts = [[]]
        for token, position in zip(part.input_ids[0].tolist(), part.positions[0].tolist(), strict=True):
            pasts.append([*pasts[-1][:position], token])
        for index, target, count in zip(part.token_indices, part.targets.tolist(), part.counts, strict=True):
            actual += [[*pasts[index + 1], target]] * count
    assert sorted(actual) == sorted(expected)


def test_a_head_with_a_hook_makes_logits_only_at_targets():
    model, docs, row_counts = tiny_lm("llama"), make_examples(), []
    model.lm_head.register_forward_hook(lambda _, given, output: row_counts.append(output.shape[1]))
    loss = run_step(step := make_step(model), docs).loss
    assert step.capabilities.head is None and row_counts[-1] < (collate_docs(docs)[2] >= 0).sum()
    assert_same(loss, compute_loss_alone(model, docs)[0], model)


@pytest.mark.parametrize("prefix_length", [0, 20, 100])
def test_micro_batches_do_not_grow_with_the_batch_and_repeat_little(prefix_length):
    rng = np.random.default_rng(0)
    prefix = rng.integers(1, N_VOCAB, prefix_length).tolist()
    docs = [{"input_ids": [*prefix, *rng.integers(1, N_VOCAB, 50).tolist(), 0]} for _ in range(400)]
    sizes = [part.input_ids.size for part in plan_docs(docs, 2048, 512)]
    assert max(sizes) <= 1.5 * max(512, 16 * (prefix_length + 3))
    assert sum(sizes) <= 1.07 * (prefix_length + 400 * 50)
