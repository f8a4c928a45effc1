"""Rows and messages with images, against transformers' template and image processor."""

import base64
import json
import shutil
from dataclasses import replace

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image, ImageDraw

from actors.weights.files import write_model
from tandem.agents.endpoint import chat_completions, messages, responses
from tandem.agents.talk import Talk
from tandem.data.builtin.pictures import picture_rows
from tandem.images import store as stores
from tandem.images.processor import Images
from tandem.images.store import ImageStore, decoded, read_image
from tandem.models.config import read_architecture
from tandem.system.errors import InputError
from tests import tiny
from tests.episodes import scripted_model
from tests.pictures import PAD, file_of, picture
from tests.prompting import episode_of, prompts_of

WIDE, TALL = file_of(picture(24, 16)), file_of(picture(16, 40, 1), "JPEG")


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def text(words):
    return {"type": "text", "text": words}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def prompts(tmp_path, models):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "tall.jpg").write_bytes(TALL)
    return lambda rows, model="qwen3_5", **settings: prompts_of(rows, tmp_path, models(model), **settings)


def by_transformers(folder, conversation, contents):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    grids = iter(processor(list(map(decoded, contents)))["image_grid_thw"])
    tokens = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    return [each for token in tokens for each in [token] * (np.prod(next(grids)) // 4 if token == PAD else 1)]


IMAGE = {"type": "image"}
FORMS = {
    "paths": {"prompt": "A <image> b <image>", "images": ["wide.png", "tall.jpg"]},
    "a list as text": {"prompt": "A <image> b <image>", "Images": "['wide.png', 'tall.jpg']"},
    "TRL": {"prompt": asking(text("A "), IMAGE, text(" b "), IMAGE), "images": [url(WIDE), {"path": "tall.jpg"}]},
    "OpenAI and Qwen": {
        "prompt": asking(
            *(text("A "), {"type": "image_url", "image_url": {"url": url(WIDE)}}),
            *(text(" b "), {"type": "image", "image": "tall.jpg"}),
        )
    },
    "Parquet": {"prompt": "A <image> b <image>", "images": [{"bytes": x, "path": "gone.png"} for x in (WIDE, TALL)]},
    "bare bytes in Parquet": {"prompt": "A <image> b <image>", "images": [WIDE, TALL]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tokens_of_transformers_and_each_image_is_stored_once(form, prompts, models, tmp_path):
    rows = [FORMS[form]] * 2
    if "Parquet" in form:
        pq.write_table(pa.Table.from_pylist(rows), rows := tmp_path / "rows.parquet")
    first, second = read = prompts(rows)
    expected = by_transformers(models("qwen3_5"), asking(text("A "), IMAGE, text(" b "), IMAGE), [WIDE, TALL])
    assert read.template.tokenizer.images.real_tokens(first.tokens).tolist() == expected
    assert first.tokens.tolist() == second.tokens.tolist()
    assert [(tmp_path / f"images/{-each}.image").read_bytes() for each in first.tokens if each < -1] == [WIDE, TALL]
    assert (len(list((tmp_path / "images").iterdir())), first.text.count("<|image_pad|>")) == (2, 2)
    assert first.row.metadata == {}


def test_an_image_without_a_place_comes_first_and_sft_trains_only_the_reply(prompts):
    [prompt] = read = prompts(
        [{"prompt": "What?", "image": "wide.png", "label": "Noise."}], response_tokens=0, label_key="label"
    )
    assert "user\n<|vision_start|><|image_pad|><|vision_end|>What?" in prompt.text
    assert (read.text_of(prompt.tokens[prompt.mask].tolist()), (prompt.tokens < 0).sum()) == ("Noise.", 6)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["gone.png"]}, r"has an image, .*gone.png, that doesn't exist"),
        ({"images": ["cut.png"]}, r"cut.png, that is damaged"),
        ({"images": ["rows.jsonl"]}, r"rows.jsonl, that is damaged, or is none of PNG"),
        ({"images": ["huge.png"]}, r"huge.png, that is over the limit of 40 million pixels, at \d+ by"),
        ({"images": ["https://example.invalid/a.png"]}, "downloads none"),
        ({"images": [7]}, "should be a path"),
        ({"prompt": "<image><image>", "images": ["wide.png"]}, "image parts than the row's 1 image"),
        ({"prompt": "<image>", "images": ["wide.png"] * 2}, "no <image> tag for 1 of the row's 2 images"),
        ({"prompt": "<|image_pad|>", "images": ["wide.png"]}, "a message spells that token"),
        ({"prompt": [{"role": "assistant", "content": [{"image": "wide.png"}]}]}, "where only text can be"),
    ],
)
def test_a_bad_image_is_named_with_its_row(row, message, prompts, tmp_path):
    (tmp_path / "cut.png").write_bytes(WIDE[:-200])
    if "huge" in message:
        Image.new("1", (7000, 7000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        list(prompts([{"prompt": "Fine."}, {"prompt": "Look."} | row]))


@pytest.mark.parametrize(("model", "message"), [("qwen", "takes no images"), ("gemma3", "use_transformers true")])
def test_a_model_that_cannot_see_is_named(model, message, prompts):
    with pytest.raises(InputError, match=f"line 1: .*{message}.*--data.ignore"):
        prompts([{"prompt": "Look.", "images": ["wide.png"]}], model)[0]
    assert prompts([{"prompt": "Look.", "images": ["gone.png"]}], model, ignore="images")[0].tokens.min() >= 0


def test_a_photo_is_turned_upright_and_transparency_is_white():
    (exif := Image.Exif())[Image.ExifTags.Base.Orientation] = 6
    assert decoded(read_image(file_of(picture(24, 16), "JPEG", exif=exif), None)).size == (16, 24)
    assert decoded(read_image(Image.new("RGBA", (4, 4)), None)).getpixel((0, 0)) == (255, 255, 255)


def test_images_whose_digests_give_one_number_keep_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "NUMBERS", range(2, 5))
    contents = [bytes([each]) for each in range(3)]
    numbers = [ImageStore(tmp_path).add(each) for each in contents * 2]
    assert (numbers[:3], [ImageStore(tmp_path).content(each) for each in numbers]) == (numbers[3:], contents * 2)


@pytest.mark.anyio
async def test_a_tools_image_follows_the_exact_tokens_of_the_turn_before(prompts, models):
    read, contexts = prompts([{"prompt": "Look."}]), []
    scripted = scripted_model(read, lambda _: "Show.", [])

    async def ask(context, *rest):
        contexts.append(context)
        return await scripted(context.clip(min=0), *rest)

    await (talk := Talk(episode_of(read, ask))).generate()
    talk.add("user", "Here.", images=[TALL])
    talk.messages = talk.messages
    await talk.generate()
    turns = [*asking(text("Look.")), {"role": "assistant", "content": "Show."}, *asking(IMAGE, text("Here."))]
    assert read.template.tokenizer.images.real_tokens(contexts[1]).tolist() == by_transformers(
        models("qwen3_5"), turns, [TALL]
    )
    assert talk.as_sample().other_sequences == []


def test_each_api_takes_an_images_bytes_and_reads_no_path(prompts, tmp_path):
    add = prompts([{"prompt": "."}]).template.tokenizer.add_image
    source = {"type": "base64", "media_type": "image/png", "data": url(WIDE).partition(",")[2]}
    bodies = {
        chat_completions: {"messages": asking({"type": "image_url", "image_url": {"url": url(WIDE)}}, text("A"))},
        responses: {
            "input": asking({"type": "input_image", "image_url": url(WIDE)}, {"type": "input_text", "text": "A"})
        },
        messages: {"messages": asking({"type": "image", "source": source}, text("A")), "max_tokens": 5},
    }
    for api, body in bodies.items():
        assert api.read(orjson.dumps(body), {}, add).messages == [{"role": "user", "content": add(WIDE) + "A"}]
    body = {"messages": asking({"type": "image_url", "image_url": {"url": str(tmp_path / "wide.png")}})}
    with pytest.raises(ValueError, match="should be bytes or a data URL"):
        chat_completions.read(orjson.dumps(body), {}, add)


def test_the_built_in_pictures_have_as_many_shapes_as_their_label_and_none_is_trained_on():
    rows, trained = (picture_rows(held_out=each) for each in (True, False))
    for row in rows[:12]:
        image, found = decoded(read_image(row["images"][0], None)), 0
        while len(coloured := np.argwhere(np.array(image).min(axis=2) < 255)):
            ImageDraw.floodfill(image, tuple(coloured[0, ::-1].tolist()), (255, 255, 255))
            found += 1
        assert str(found) == row["label"]
    assert not {row["images"][0] for row in rows} & {row["images"][0] for row in trained}
    assert (len({str(row["prompt"]) for row in rows}), [row["label"] for row in rows].count("3")) == (1, 16)


def test_transformers_applies_the_runs_image_options_to_the_exported_model(models, tmp_path):
    origin = shutil.copytree(models("qwen2_5_vl"), tmp_path / "origin")
    older = {"size": None, "min_pixels": 64, "max_pixels": 4096}  # As Qwen2.5-VL is published.
    (origin / "preprocessor_config.json").write_text(json.dumps(tiny.IMAGE_PROCESSOR | older))
    model = replace(read_architecture(origin), image_options={"size": {"longest_edge": 256}})
    write_model(tmp_path / "hf", origin, model, iter(tiny.stored(origin).items()))
    theirs = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path / "hf")
    assert theirs([picture(64, 64)])["image_grid_thw"].tolist() == [[1, 4, 4]]
    assert Images(origin, model, ImageStore()).of_size((64, 64)).grid == (2, 2)
