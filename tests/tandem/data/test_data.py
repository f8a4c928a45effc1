import csv
import gzip
import io
import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.data_source import Source
from tandem.config.schema import DataConfig
from tandem.data import records, spool
from tandem.data.builtin import arithmetic
from tandem.data.builtin.lookup import lookup_rows
from tandem.data.order import row_at, sample_seed
from tandem.data.rows import Rows
from tandem.system.errors import InputError

ROWS = [{"prompt": 'é\u2028, "a";\nb?', "label": "9007199254740993123456"}, {"prompt": "b", "label": "2"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CONVERSATION = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "so"}]


def as_csv(rows=ROWS, header=("prompt", "label"), **options):
    csv.writer(text := io.StringIO(), **options).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def rows_of(folder, content, name="x.jsonl", part="", **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Rows(f"{folder / name}{part}", [folder / name], DataConfig(**settings))


def read(*arguments, **settings):
    return [(row.prompt, row.label, row.metadata) for row in rows_of(*arguments, **settings)]


FORMS = {
    "plain.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n\n \n"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "unended.jsonl": LINES.strip(),
    "case.jsonl": LINES.replace('"prompt"', '"Prompt"'),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": as_csv(),
    "excel.csv": ("sep=;\r\n" + as_csv(delimiter=";") + ";\r\n").encode("utf-8-sig"),
    "titled.CSV": "My prompts,\n\n" + as_csv(header=("PROMPT", "Label")),
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    "unicode.txt": as_csv(delimiter="\t").encode("utf-16"),
    "x.parquet": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    assert read(tmp_path, FORMS[name], name) == [(row["prompt"], row["label"], {}) for row in ROWS]


BROKEN = {
    "middle.jsonl": (LINES + '{"prompt": "c\n' + LINES, "middle.jsonl, line 3: not JSON"),
    "column.jsonl": ('\n{"q": "a", "m": {"n": 1}}', r"line 2: no column 'prompt'. The row has \['q', 'm', 'm.n'\]"),
    "label.jsonl": ('{"prompt": "a"}', "no column 'label'.*--data.label_key"),
    "number.json": ('[\n{"prompt": "a", "label": 1},\n2]', "line 3: not a JSON object"),
    "cut.json": (json.dumps(ROWS)[:-1], "cut short"),
    "empty.jsonl": ('{"prompt": " ", "label": 1}', "should be some text"),
    "turn.jsonl": ('{"prompt": [{"role": "user"}], "label": 1}', "should be some text"),
    "role.jsonl": ('{"prompt": [{"role": "narrator", "content": "a"}], "label": 1}', "the roles are"),
    "total.csv": ("prompt,label\na,1\nTotal,1\n", "line 3: .* row of totals"),
    "image.jsonl": ('{"prompt": [{"role": "user", "content": [{"video": "a"}]}], "label": 1}', "isn't text"),
    "half.jsonl": ('{"prompt": "\\ud83d", "label": 1}', "half of a character"),
    "half.json": ('[{"prompt": "\\ud83d", "label": 1}]', "half of a character"),
    "whole.jsonl": ('{"prompt": "\\ud83d\\ude00", "label": }', "line 1: not JSON"),
    "unmarked.jsonl": (LINES.encode("utf-16-le"), "line 1: this is not UTF-8"),
    "utf32.jsonl": (LINES.encode("utf-32"), "line 1: this is not UTF-8"),
    "latin.jsonl": ('\n{"prompt": "é", "label": 1}'.encode("cp1252"), "line 2: this is not UTF-8"),
    "nothing.jsonl": ("\n", "has no rows"),
    "nothing.csv": ("", "has no rows"),
    "comma.csv": ('prompt,label\n"a\nb",1\nc, d,2\n', "line 4: the header has 2 cells, and this row has 3"),
    "quote.csv": ('prompt,label\n"a,1\nb,2\n', "line 2: unexpected end"),
    "twice.csv": ("prompt,label,label\na,1,2\n", "two columns are called 'label'"),
    "decimal.csv": ("prompt;label\na;1,250\n", "line 2: .* may be a decimal comma"),
    "cut.parquet": (as_parquet(ROWS)[:-9], "damaged or unfinished Parquet"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "can't be read"),
    "book.xlsx": (b"PK\3\4...", "is a workbook"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(name, tmp_path):
    with pytest.raises(InputError, match=BROKEN[name][1]):
        read(tmp_path, BROKEN[name][0], name)


def test_a_row_or_a_file_past_the_limits_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="line 3: the row is over the limit of 16 MiB"):
        read(tmp_path, LINES + "x" * records.MAX_ROW_BYTES)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(records.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        Rows(str(tmp_path / "huge"), [tmp_path / "huge"], DataConfig())
    monkeypatch.setattr(spool, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="over the limit of 4 GiB or 3 rows"):
        read(tmp_path, LINES * 2)
    assert len(read(tmp_path, LINES * 2, part="@[:3]")) == 3


def test_verls_columns(tmp_path):
    row = {
        "prompt": CONVERSATION[:1],
        "reward_model": {"ground_truth": 2**70},
        "extra_info": {"index": 7},
        "ability": "math",
    }
    found = read(tmp_path, json.dumps(row), label_key="reward_model.ground_truth", metadata_key="extra_info")
    assert found == [(CONVERSATION[:1], 2**70, {"reward_model": row["reward_model"], "ability": "math", "index": 7})]


def test_other_columns_become_metadata_and_a_label_is_optional(tmp_path):
    row = json.dumps({"q": "a", "tests": [1], "metadata": {"source": "s"}})
    assert read(tmp_path, row, prompt_key="q", label_key=None) == [("a", None, {"tests": [1], "source": "s"})]


def test_messages_are_known_in_a_cell_in_sharegpts_form_and_in_parts(tmp_path):
    shared = [{"from": "human", "value": "it's"}, {"from": "gpt", "value": "so"}]
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CONVERSATION]
    table = pd.DataFrame({"prompt": [CONVERSATION, json.dumps(CONVERSATION), shared, parts], "label": 1}).to_csv()
    assert [prompt for prompt, *_ in read(tmp_path, table, "x.csv")] == [CONVERSATION] * 4


@given(
    texts=st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")).filter(str.strip), min_size=1
    ),
    form=st.sampled_from(["jsonl", "json", "parquet", ",", ";", "\t"]),
    escaped=st.booleans(),
)
def test_any_text_comes_back(texts, form, escaped, tmp_path_factory):
    rows = [{"prompt": text, "label": f"a{text}"} for text in texts]
    lines = [json.dumps(row, ensure_ascii=escaped) for row in rows]
    written = {"jsonl": "\n".join(lines), "json": f"[{','.join(lines)}]", "parquet": as_parquet(rows)}
    content, name = (written[form], form) if form in written else (as_csv(rows, delimiter=form), "x.csv")
    assert read(tmp_path_factory.getbasetemp(), content, name) == [(text, f"a{text}", {}) for text in texts]


@given(start=st.none() | st.integers(-9, 9), stop=st.none() | st.integers(-9, 9))
def test_a_slice_is_pythons_over_all_files(start, stop, tmp_path_factory):
    files = [tmp_path_factory.getbasetemp() / name for name in "ab"]
    for at, file in enumerate(files):
        file.write_text("".join(json.dumps({"prompt": "a", "label": 3 * at + n}) + "\n" for n in range(3)))
    source = str(Source.parse(f"x.jsonl@[{start}:{stop}]".replace("None", "")))
    if expected := list(range(6))[start:stop]:
        rows = Rows(source, files, DataConfig())
        assert [(row.index, row.label) for row in rows] == [(n, n) for n in expected]
        assert rows.where(rows[-1]) == f"{files[expected[-1] // 3]}, line {expected[-1] % 3 + 1}"
    else:
        with pytest.raises(InputError, match="has no rows"):
            Rows(source, files, DataConfig())


def test_what_is_a_file_and_what_the_hubs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here/it").mkdir(parents=True)
    kinds = {"a/b": "hub", "a/b:c:test@[:5]": "hub", "a/b.jsonl": "file", "./a/b": "file", "here/it": "file"}
    assert {text: Source.parse(text).kind for text in kinds} == kinds


def test_rows_count_by_their_contents_and_outlast_an_edit(tmp_path):
    rows = rows_of(tmp_path, LINES)
    assert rows.spool.identity == rows_of(tmp_path, FORMS["crlf.jsonl"], "y").spool.identity
    assert rows.spool.identity != rows_of(tmp_path, LINES.replace('"2"', '"3"')).spool.identity
    assert rows[1].label == "2"


def test_a_large_file_is_read_once_until_it_changes_or_its_copy_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_HOME", str(tmp_path))
    monkeypatch.setattr(spool, "MIN_CACHED_ROWS", 2)

    def reopened():
        rows = Rows(str(tmp_path / "x.csv"), [tmp_path / "x.csv"], DataConfig())
        return rows.spool, (rows.spool.identity, list(rows), rows[1], rows.where(rows[1]))

    (tmp_path / "x.csv").write_text(as_csv())
    for checks in ("some", "others"):
        first, expected = reopened()
        first.keep(checks)
        assert (reopened()[0].passed, reopened()[1]) == (checks, expected)
    [kept] = tmp_path.glob("data/*")
    kept.write_bytes(kept.read_bytes()[:-5])
    assert (reopened()[0].passed, reopened()[1]) == (None, expected)
    reopened()[0].keep("again")
    (tmp_path / "x.csv").write_text(as_csv().replace(",2", ",3"))
    assert (reopened()[0].passed, reopened()[1][2].label) == (None, "3")


def test_the_lookup_task_has_true_labels_and_really_holds_prompts_out():
    train, held_out = lookup_rows(held_out=False), lookup_rows(held_out=True)
    questions = [row["prompt"][0]["content"] for row in train + held_out]
    assert (len(train), len(held_out), len(set(questions))) == (512, 128, 640)
    for question, row in zip(questions, train + held_out, strict=True):
        asked = re.search(r"How many (\w+)", question)[1]
        assert re.search(rf"(\d) {asked}", question)[1] == row["label"]


def test_so_does_the_arithmetic_task():
    rows = arithmetic.questions(held_out=False) + arithmetic.questions(held_out=True)
    assert len({row["prompt"] for row in rows}) == len(rows) == 2048 + 32
    assert all(str(eval(row["prompt"][8:-1])) == row["label"] for row in rows)


@given(size=st.integers(1, 30), seed=st.integers(0, 2**40), shuffle=st.booleans())
def test_each_epoch_gives_out_every_prompt_once(size, seed, shuffle):
    drawn = [row_at(group, size, seed, shuffle) for group in range(2 * size)]
    for epoch in (0, 1):
        indices = [index for its_epoch, index in drawn if its_epoch == epoch]
        assert (sorted(indices) if shuffle else indices) == list(range(size))


def test_order_and_seeds_differ_by_epoch_and_seed():
    orders = {tuple(row_at(first + n, 20, seed, True)[1] for n in range(20)) for first in (0, 20) for seed in (0, 1)}
    assert len(orders) == 4
    assert len({sample_seed(*[int(n == place) for n in range(5)]) for place in range(6)}) == 6


def test_a_saved_copy_is_read_in_place_of_a_file_that_was_edited_or_deleted(tmp_path):
    def read():
        return Rows(str(file), [file], DataConfig(), copies=tmp_path / "copies")

    (file := tmp_path / "rows.csv").write_text("prompt,label\na,1\nb,2\n")
    (first := read()).spool.save_copy()
    for change in (lambda: file.write_text("half saved"), file.unlink):
        change()
        assert (list(again := read()), again.spool.identity) == (list(first), first.spool.identity)
        assert again.where(again[1]) == f"{file}, line 3"
