"""A batch has fastai's types, and works in a plain PyTorch loop."""

import copy
import io
import pickle

import torch
from fastai.text.data import LMTensorText

from fastai_compactlm.all import SmallGPT, StreamLMDataLoader, Vocab, write_corpus


def get_batch():
    return StreamLMDataLoader(write_corpus([range(20)], None, Vocab(map(str, range(20)))), 2, 4).one_batch()


def test_ids_keep_their_type_and_their_memory():
    x, _ = get_batch()
    kept = [x[0], x.to("cpu"), x.clone(), torch.cat([x, x]), *x, copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    assert {type(ids) for ids in kept} == {LMTensorText}
    x[0][1] = 7
    assert x.tolist() == [[0, 7, 2, 3], [9, 10, 11, 12]]


def test_a_plain_loop_computes_the_same_loss_as_on_plain_tensors():
    batch, model = get_batch(), SmallGPT(20, 4, width=8)
    actual, expected = (
        torch.nn.functional.cross_entropy(model(x.to("cpu")[:, :3]).flatten(0, 1), y[:, :3].flatten()).item()
        for x, y in (batch, [torch.tensor(ids.tolist()) for ids in batch])
    )
    assert actual == expected


def test_a_batch_without_its_type_loads_with_weights_only():
    torch.save(get_batch()[0].as_subclass(torch.Tensor), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).shape == (2, 4)
