import numpy as np
import pytest
import torch
from flash_kernels import attend_segments, use_flash_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastai_compactlm.all import causal_mask, document_attention
from fastai_compactlm.model import attention


def attend_by_rule(query, key, value, pos, window=None, softcap=None):
    """Each token sees the latest token at each position up to its own, worked out one token at a time."""
    visible = torch.zeros(len(pos), 1, pos.shape[1], pos.shape[1], dtype=torch.bool)
    for row, positions in enumerate(pos.tolist()):
        seen = []
        for token, position in enumerate(positions):
            seen = [*seen[:position], token]
            visible[row, 0, token, seen[-window:] if window else seen] = True
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value


def make_random_case(seed, shares):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(2):
        row = [0]
        while len(row) < 50:
            restart = rng.integers(row[-1] + 1) if shares else 0
            row.append(restart if rng.random() < 0.15 else row[-1] + 1)
        rows.append(row)
    torch.manual_seed(seed)
    return [torch.randn(2, heads, 50, 8, requires_grad=True) for heads in (4, 2, 2)], torch.tensor(rows)


def get_output_and_gradients(output, parts):
    return [output, *torch.autograd.grad(output.sin().sum(), parts)]


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([None, 1, 5]), st.sampled_from([None, 0.7]))
def test_outputs_and_gradients_follow_the_rule(seed, shares, window, softcap):
    parts, pos = make_random_case(seed, shares)
    actual = document_attention(*parts, pos, window=window, softcap=softcap)
    expected = attend_by_rule(*parts, pos, window, softcap)
    torch.testing.assert_close(
        get_output_and_gradients(actual, parts), get_output_and_gradients(expected, parts), atol=1e-5, rtol=1e-4
    )


def test_a_sliced_batch_shares_nothing():
    parts, _ = make_random_case(0, False)
    pos = torch.cat([torch.arange(5, 35), torch.arange(10, 30)]).repeat(2, 1)
    expected = torch.nn.functional.scaled_dot_product_attention(*parts, causal_mask(pos), enable_gqa=True)
    torch.testing.assert_close(document_attention(*parts, pos), expected)


def test_positions_changed_in_place_are_read_again():
    parts, pos = make_random_case(1, False)
    document_attention(*parts, pos)
    pos[:] = torch.arange(50)
    torch.testing.assert_close(document_attention(*parts, pos), attend_by_rule(*parts, pos))
    with pytest.raises(ValueError, match="pos must be"):
        document_attention(*parts, pos[:1])


def test_a_thousand_tiny_documents_take_a_few_small_calls(monkeypatch):
    shapes, real = [], attention.attend_dense
    monkeypatch.setattr(
        attention, "attend_dense", lambda query, *rest: shapes.append(query.shape) or real(query, *rest)
    )
    pos = torch.cat([torch.arange(n) for n in np.random.default_rng(0).integers(1, 20, 1000)])[None]
    document_attention(*torch.randn(3, 1, 2, pos.shape[1], 4), pos)
    assert len(shapes) <= 6 and max(shape[2] for shape in shapes) == 19


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_compiled_in_one_graph(dropout):
    parts, pos = make_random_case(2, True)
    compiled = torch.compile(document_attention, backend="aot_eager", fullgraph=True)
    output = compiled(*parts, pos, window=5, dropout=dropout)
    if dropout:  # the output is linear in the values, so only the same dropout gives it back from their gradient
        torch.testing.assert_close((torch.autograd.grad(output.sum(), parts[2])[0] * parts[2]).sum(), output.sum())
        assert not torch.allclose(output, attend_by_rule(*parts, pos, 5), atol=0.1)
    else:
        torch.testing.assert_close(
            get_output_and_gradients(output, parts), get_output_and_gradients(attend_by_rule(*parts, pos, 5), parts)
        )


def test_short_segments_behind_a_long_prefix_share_one_copy_of_its_keys():
    pos = torch.cat([torch.arange(200), *[torch.arange(200 - n % 3, 204) for n in range(40)]])[None]
    parts = [torch.randn(1, 2, pos.shape[1], 4, requires_grad=True) for _ in range(3)]
    for window in (None, 9):
        actual, expected = document_attention(*parts, pos, window=window), attend_by_rule(*parts, pos, window)
        torch.testing.assert_close(
            get_output_and_gradients(actual, parts), get_output_and_gradients(expected, parts), atol=1e-5, rtol=1e-4
        )
    assert (
        len(attention.BucketedAttention(attention.Segments.from_positions(pos.numpy()), pos.device).key_indices) < 1500
    )


def test_the_varlen_kernel_is_used_only_where_it_agrees():
    arguments = torch.device("cpu"), torch.bfloat16
    assert not attention.is_varlen_supported(*arguments)
    with use_flash_kernels(lambda *args: attend_segments(*args[:-1], -1)):  # a kernel that ignores the window
        assert not attention.is_varlen_supported(*arguments)
    with use_flash_kernels() as calls:
        assert attention.is_varlen_supported(*arguments)
        calls.clear()
        parts, pos = make_random_case(3, True)
        actual = document_attention(*(part.bfloat16() for part in parts), pos, window=5)
        torch.testing.assert_close(actual.float(), attend_by_rule(*parts, pos, 5), atol=0.03, rtol=0.03)
        assert calls == [100]


def test_the_varlen_kernel_takes_our_arguments_on_fake_cuda_tensors():
    with FakeTensorMode():
        offsets, indices = (torch.empty(size, dtype=torch.int32, device="cuda") for size in (4, 55))
        parts = [torch.empty(43, heads, 64, dtype=torch.bfloat16, device="cuda") for heads in (4, 2, 2)]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # choosing cuDNN would query the device
            inputs = attention.VarlenInputs(offsets, 32, offsets, indices)
            output = attention.attend_varlen(*parts, inputs, attention.AttentionOptions(window=7))
        assert (output.shape, output.dtype, output.is_cuda) == (parts[0].shape, torch.bfloat16, True)
