"""CPU kernels for aten's two FlashAttention operators, so that the code path of a GPU runs without one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from fastai_compactlm.model.attention import is_varlen_supported


def attend_segments(query, key, value, query_offsets, key_offsets, scale, window):
    """As FlashAttention documents it: the last query of each segment is aligned with its last key."""
    queries = query.float().tensor_split(query_offsets[1:-1].tolist())
    keys, values = (tensor.float().tensor_split(key_offsets[1:-1].tolist()) for tensor in (key, value))
    outputs = []
    for tensors in zip(queries, keys, values, strict=True):
        shift = len(tensors[1]) - len(tensors[0])
        visible = torch.ones(len(tensors[0]), len(tensors[1]), dtype=torch.bool).tril(shift)
        visible = visible.triu(shift - window) if window >= 0 else visible
        tensors = [tensor.transpose(0, 1) for tensor in tensors]
        with torch.autocast("cpu", enabled=False):
            output = torch.nn.functional.scaled_dot_product_attention(*tensors, visible, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


class KernelCalls(list):
    """The query count of each forward call. With `skips_arithmetic`, the kernels return zeros, for timing the host."""

    skips_arithmetic = False


@contextmanager
def use_flash_kernels(attend=attend_segments):
    """Register the kernels, and yield their `KernelCalls`."""
    calls = KernelCalls()

    def run_forward(query, key, value, query_offsets, key_offsets, max_q, max_k, *args, scale=None, **options):
        calls.append(len(query))
        extras = torch.empty(query.shape[1], len(query)), torch.empty(2, dtype=torch.uint64), query, query
        if calls.skips_arithmetic:
            return query.new_zeros(query.shape), *extras
        assert query.dtype == key.dtype == value.dtype and query.itemsize == 2, "FlashAttention takes only 16 bits"
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert query_offsets.diff().max() <= max_q and key_offsets.diff().max() <= max_k
        return attend(query, key, value, query_offsets, key_offsets, scale, options["window_size_left"]), *extras

    def run_backward(
        gradient, query, key, value, output, lse, query_offsets, key_offsets, *args, scale=None, **options
    ):
        if calls.skips_arithmetic:
            return tuple(tensor.new_zeros(tensor.shape) for tensor in (query, key, value))

        def differentiate():
            inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
            output = attend(*inputs, query_offsets, key_offsets, scale, options["window_size_left"])
            return tuple(each.contiguous() for each in torch.autograd.grad(output, inputs, gradient))

        with ThreadPoolExecutor(1) as thread:  # autograd is disabled in the thread that runs a kernel
            return thread.submit(differentiate).result()

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", run_forward, "CPU")
    library.impl("_flash_attention_backward", run_backward, "CPU")
    is_varlen_supported.cache_clear()
    try:
        yield calls
    finally:
        library._destroy()
        is_varlen_supported.cache_clear()
