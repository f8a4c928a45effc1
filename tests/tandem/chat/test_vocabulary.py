import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tandem.chat.tokenizer import Tokenizer
from tandem.chat.vocabulary import read_vocabulary
from tests import tiny


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("vocabulary"))
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_tokens(["<think>", "two words", "é", "café", "日本"])
    library.save(str(folder / "tokenizer.json"))
    return read_vocabulary(folder, {}), library


@given(st.lists(st.integers(0, 270) | st.integers(255, 270), max_size=200))
def test_any_ids_decode_as_the_library_decodes_them(both, tokens):
    ours, library = both
    assert ours.decoder(ours.special)(tokens) == library.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "PreTrainedTokenizerFast", "LlamaTokenizerFast"])
@pytest.mark.parametrize("where", ["added_tokens_decoder", "additional_special_tokens", "added_tokens.json"])
def test_tokens_that_only_the_settings_have_get_transformers_ids(tmp_path, kind, where):
    """As Qwen2.5's first files had `<tool_call>`."""
    tiny.save_tokenizer(tmp_path)
    size = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab_size()
    words = {size: "<tool_call>", size + 1: "<|new|>"}
    written = {"tokenizer_class": kind, "eos_token": "<|im_end|>", "unk_token": None, "bos_token": None}
    if where == "added_tokens.json":
        (tmp_path / where).write_text(json.dumps({word: number for number, word in words.items()}))
    elif where == "added_tokens_decoder":
        flags = {"lstrip": False, "normalized": False, "single_word": False}
        written[where] = {n: {"content": w, "special": "|" in w, "rstrip": "|" in w} | flags for n, w in words.items()}
    else:
        written[where] = list(words.values())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(written))
    ours, theirs = Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "a<tool_call>b<|new|>c<|im_end|>" + " d<|new|> e" * (kind != "LlamaTokenizerFast")
    assert (tokens := ours.encode(text, rendered=True)) == theirs.encode(text, add_special_tokens=False)
    assert size in tokens
    assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)
