import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.schema import DataConfig
from tandem.data.lookup import lookup_rows
from tandem.data.order import draws, sample_seed
from tandem.data.prompts import Renderer
from tandem.data.rows import Row, read_rows
from tandem.errors import InputError
from tandem.models.config import read_architecture
from tandem.models.tokenizer import Tokenizer

CLEAN = '{"prompt": "é\u2028?", "label": 9007199254740993123456}\n{"prompt": "b", "label": "2", "id": 7}\n'


def read(tmp_path, content, **settings):
    (tmp_path / "x.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(r.prompt, r.label, r.metadata) for r in read_rows(str(tmp_path / "x.jsonl"), DataConfig(**settings))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n \n"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.strip(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content, tmp_path):
    assert read(tmp_path, content) == [("é\u2028?", 9007199254740993123456, {}), ("b", "2", {"id": 7})]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '{"prompt": "c\n' + CLEAN, "x.jsonl, line 3: not JSON"),
        ('\n{"question": "a", "label": 1}', r"line 2: no column 'prompt'. The row has \['question', 'label'\]"),
        ('[{"prompt": "a", "label": 1}]', "line 1: not a JSON object"),
        ('{"prompt": " ", "label": 1}', "should be some text"),
        ('{"prompt": [{"role": "user"}], "label": 1}', "should be some text"),
        ('{"prompt": "\\ud83d", "label": 1}', "half of a character"),
        ('\n{"prompt": "é", "label": 1}'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("\n", "has no rows"),
    ],
)
def test_a_broken_file_is_named_with_its_line(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_other_columns_become_metadata_and_a_label_is_optional(tmp_path):
    row = json.dumps({"q": "a", "tests": [1], "metadata": {"source": "s"}})
    assert read(tmp_path, row, prompt_key="q", label_key=None) == [("a", None, {"tests": [1], "source": "s"})]


@given(texts=st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1), escaped=st.booleans())
def test_any_text_comes_back(texts, escaped, tmp_path_factory):
    content = "\n".join(json.dumps({"prompt": text, "label": text}, ensure_ascii=escaped) for text in texts)
    assert read(tmp_path_factory.getbasetemp(), content) == [(text, text, {}) for text in texts]


def test_a_prompt_that_leaves_no_room_for_its_response_is_dropped_whole(qwen):
    renderer = Renderer(Tokenizer(qwen), read_architecture(qwen), chat_template=False, max_response_tokens=250)
    rows = [Row(n, "x", "a" * n, None, {}) for n in (6, 7)]
    assert [len(prompt.tokens) for prompt in renderer.render_all(rows)] == [6]
    with pytest.raises(InputError, match="No prompt fits"):
        renderer.render_all(rows[1:])


def test_the_lookup_task_has_true_labels_and_really_holds_prompts_out():
    train, held_out = lookup_rows(held_out=False), lookup_rows(held_out=True)
    questions = [row["prompt"][0]["content"] for row in train + held_out]
    assert (len(train), len(held_out), len(set(questions))) == (512, 128, 640)
    for question, row in zip(questions, train + held_out, strict=True):
        asked = re.search(r"How many (\w+)", question)[1]
        assert re.search(rf"(\d) {asked}", question)[1] == row["label"]


@given(per_step=st.integers(1, 9), size=st.integers(1, 30), seed=st.integers(0, 2**40), shuffle=st.booleans())
def test_each_epoch_gives_out_every_prompt_once(per_step, size, seed, shuffle):
    drawn = [
        draw for step in range(1, 2 * size + 1) for draw in draws((step - 1) * per_step, per_step, size, seed, shuffle)
    ]
    assert [draw.group for draw in drawn] == list(range(len(drawn)))
    for epoch in (0, 1):
        indices = [draw.index for draw in drawn if draw.epoch == epoch]
        assert (sorted(indices) if shuffle else indices) == list(range(size))


def test_order_and_seeds_differ_by_epoch_and_seed():
    orders = [tuple(draw.index for draw in draws(first, 20, 20, seed, True)) for first in (0, 20) for seed in (0, 1)]
    assert len(set(orders)) == 4
    assert len({sample_seed(*[int(n == place) for n in range(5)]) for place in range(6)}) == 6
