"""TRL's default `max_length` never truncates a corpus's documents."""

import pytest
from tiny_models import tiny_lm
from trl import SFTConfig, SFTTrainer

from fastai_compactlm.all import CorpusError, build_corpus, to_dataset
from fastai_compactlm.model.pretrained import to_transformers_tokenizer


def test_only_a_chosen_max_length_truncates(tmp_path):
    corpus = build_corpus(["x" * 1100, "a"], tok="bytes")
    dataset, tokenizer = to_dataset(corpus, cache_dir=tmp_path), to_transformers_tokenizer(corpus.vocab)

    def get_longest_row(**options):
        config, model = SFTConfig(str(tmp_path), bf16=False, use_cpu=True, **options), tiny_lm("llama", vocab_size=256)
        trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
        return max(map(len, trainer.train_dataset["input_ids"]))

    assert (get_longest_row(max_length=None), get_longest_row(max_length=8)) == (1101, 8)
    with pytest.raises(CorpusError, match="would truncate 1 of 2 documents"):
        get_longest_row()
    short = to_dataset(corpus[1:], cache_dir=tmp_path)
    config, model = SFTConfig(str(tmp_path), bf16=False, use_cpu=True), tiny_lm("llama", vocab_size=256)
    with pytest.raises(CorpusError, match="would truncate"):
        SFTTrainer(model, config, None, short, {"long": dataset}, tokenizer)
    with pytest.raises(CorpusError, match="would truncate"):
        SFTTrainer(model, config, None, short, None, tokenizer).evaluate(dataset)
