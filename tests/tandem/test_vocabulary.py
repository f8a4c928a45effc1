import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tandem.models.vocabulary import read_vocabulary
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
    assert ours.decode(tokens) == library.decode(tokens, skip_special_tokens=True)
