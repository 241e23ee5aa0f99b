import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgpt.errors import UserError
from jaxgpt.tokenizer import FILE_NAME, Bytes, Chars, make_tokenizer, pieces, read_tokenizer
from jaxgpt.tokenizer import base as tokenizers

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@seeded
@given(st.text())
def test_any_text_comes_back(gpt2, text):
    for tokenizer in (gpt2, Bytes(), Chars.of([text])):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert all(ids < tokenizer.end_of_text)


def test_gpt2s_known_ids(gpt2):
    assert (gpt2.size, gpt2.end_of_text) == (50257, 50256)
    assert gpt2.encode("Hello world").tolist() == [15496, 995]
    assert gpt2.encode("a<|endoftext|>b").tolist() == [64, 27, 91, 437, 1659, 5239, 91, 29, 65]


def test_gpt2_agrees_with_transformers(gpt2, real_data):
    from transformers import AutoTokenizer

    text = (real_data / "wikitext2_test.txt").read_text(encoding="utf-8")[:300_000]
    assert gpt2.encode(text).tolist() == AutoTokenizer.from_pretrained("openai-community/gpt2")(text)["input_ids"]


@seeded
@given(st.lists(st.sampled_from(["it's ", "a\n\n", "  b ", "12 ", "é!\n", "\n c\n", "日本 ", "'ll\t \n"]), max_size=60))
def test_pieces_encode_as_the_whole_does(gpt2, words):
    text = "".join(words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizers, "PIECE", 16)
        parts = list(pieces([text[:7], text[7:50], text[50:]]))
    assert all(len(part) <= 16 for part in parts)
    assert [i for part in parts for i in gpt2.encode_piece(part)] == gpt2.encode_piece(text).tolist()


@pytest.mark.parametrize("blank", [" ", "\n"])
def test_a_million_blanks(gpt2, blank):
    text = blank * 1_000_000 + "x"
    assert gpt2.decode(gpt2.encode(text)) == text


def test_a_stored_tokenizer_needs_no_network(gpt2, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    with pytest.raises(UserError, match="bytes tokenizer"):
        make_tokenizer("gpt2")
    for tokenizer in (gpt2, Bytes(), Chars.of(["Hello world é"])):
        (tmp_path / FILE_NAME).write_text(tokenizer.to_json())
        assert read_tokenizer(tmp_path).encode("Hello é").tolist() == tokenizer.encode("Hello é").tolist()


def test_what_cannot_be_encoded_is_named():
    with pytest.raises(UserError, match="has no 'é'"):
        Chars.of(["abc"]).encode("abé")
    with pytest.raises(UserError, match="not valid UTF-8"):
        Bytes().encode("a\udce9")
    with pytest.raises(UserError, match="Did you mean gpt2"):
        make_tokenizer("gpt-2")
