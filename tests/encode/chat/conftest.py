import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fastai_compactlm.encode.factory import make_encoder

CHAT_TEMPLATE = (
    "{{ style }}{{ budget }}{{ tools | tojson if tools else '' }}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="session")
def chat_encoder():
    """A byte-level encoder whose chat template writes reasoning, calls, tools and two variables."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bare = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    bare.pre_tokenizer, bare.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return make_encoder(PreTrainedTokenizerFast(tokenizer_object=bare, eos_token="<end>", chat_template=CHAT_TEMPLATE))
