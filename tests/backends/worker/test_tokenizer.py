import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.tokenizer import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEMPLATE = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('A user must begin.') }}{% endif %}"
    "<s>{{ messages[0].content | trim }}<s>"
)


@pytest.fixture
def tokenizer(tmp_path):
    """In the style of Llama 2 and Mistral: a start token, marked spaces and bytes as a fallback."""
    pieces = ["<s>", SPACE, "a", "<0xC3>", "<0xA9>"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", SPACE)
    core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.enable_truncation(2)
    wrapper = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    wrapper.chat_template = TEMPLATE
    wrapper.save_pretrained(tmp_path)
    return Tokenizer(tmp_path)


def test_tokens_spell_their_exact_bytes_and_nothing_is_truncated(tokenizer):
    spelt = [tokenizer.token_bytes(token) for token in tokenizer.encode("a é")]
    assert spelt == [b"<s>", b"a", b" ", b"\xc3", b"\xa9"]


def test_a_chat_gets_its_start_token_once(tokenizer):
    assert tokenizer.encode_chat([{"role": "user", "content": "a"}], {}) == [0, 2, 0]


def test_an_open_message_keeps_the_white_space_that_its_template_would_trim(tokenizer):
    messages = [{"role": "user", "content": "a "}]
    assert tokenizer.encode_chat(messages, {}, opens_answer=False, leaves_open=True) == [0, 2, 1]
    with pytest.raises(RequestError, match="shows the last message"):
        tokenizer.encode_chat(messages * 2, {}, opens_answer=False, leaves_open=True)


def test_a_templates_own_refusal_reaches_the_caller(tokenizer):
    with pytest.raises(RequestError, match="A user must begin"):
        tokenizer.encode_chat([{"role": "assistant", "content": "a"}], {})
