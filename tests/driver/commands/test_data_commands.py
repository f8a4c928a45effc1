"""`tandem data`, `score` and `experiments`, Hub datasets, `data.prepare` and `.env`."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from datasets.data_files import DataFilesDict, get_data_patterns

from driver.prepare.hub_data import choose_files
from driver.settings import dotenv_file
from driver.settings.load import experiments
from tandem.system.errors import InputError
from tests import fakes, tiny
from tests.commands import serving, succeeded, write_lines


def lines(text):
    return list(map(json.loads, text.splitlines()))


def test_data_shows_the_tokens_of_each_row_and_counts_the_dropped(tandem, tmp_path, qwen):
    (tmp_path / "x.csv").write_text("Question;Answer\nOne \x1b[2J?;1\nA much longer one than the limit allows;Paris\n")
    settings = ["--model", qwen, "--data.prompt_key=question", "--data.label_key=answer", "--rollout.max_tokens=210"]
    first, second = lines(tandem("data", "--json", *settings, "x.csv")[1])
    message = {"role": "user", "content": "One \x1b[2J?"}
    expected = transformers.AutoTokenizer.from_pretrained(qwen).apply_chat_template(
        [message], add_generation_prompt=True
    )
    assert first.items() >= {"tokens": expected["input_ids"], "label": "1", "dropped": False}.items()
    assert (second["label"], second["dropped"]) == ("Paris", True)
    shown = tandem("data", "x.csv", *settings)[1]
    assert ("One \\x1b[2J?" in shown, shown.endswith("with a response of 210.\n")) == (True, True)
    assert shown.splitlines()[-1].startswith("Dropped 1 of them as over the model's context")


def test_data_shows_what_sft_trains(tandem, qwen):
    shown = tandem("data", "sft", "--model", qwen, "--data.train", "builtin:arithmetic-talks@[:1]")[1]
    assert [line.split(": ")[1][:7] for line in shown.splitlines() if line.startswith("--- trained")] == [
        "'<tool_",
        "'It is ",
    ]


def test_score_gives_a_line_a_row_and_groups_rows_by_their_prompt(tandem, tmp_path):
    (tmp_path / "r.py").write_text("def size(samples): return [len(samples) / int(s.label) for s in samples]")
    rows = [{"prompt": prompt, "response": "1", "label": label} for prompt, label in ("a1", "a2", "b0", "c1")]
    write_lines(tmp_path / "x.jsonl", rows)
    code, output, _ = tandem("score", "x.jsonl", "--reward.name", "r.py:size", "--json")
    assert (code, [line["reward"] for line in lines(output)]) == (0, [2, 1, None, 1])
    assert "ZeroDivisionError" in lines(output)[2]["error"]
    assert "The row has ['prompt', 'response', 'label']" in tandem("score", "x.jsonl", "--response-key", "text")[2]


PREPARE = """
import json, pathlib, sys
with open("calls", "a") as calls: calls.write("x")
pathlib.Path(sys.argv[1], "rows.jsonl").write_text(json.dumps({"prompt": "a", "label": LABEL}))
sys.exit(LABEL == 0)
"""


def test_a_preparation_runs_once_and_again_when_its_script_changes_and_a_failed_one_leaves_nothing(
    tandem, tmp_path, qwen
):
    settings = ["--model", qwen, "--rollout.max_tokens=8", "--data.prepare", "python 'my script.py' {output}"]

    def label_with(label, name="rows.jsonl"):
        (tmp_path / "my script.py").write_text(PREPARE.replace("LABEL", str(label)))
        code, output, errors = tandem("data", f"prepared:{name}", *settings, "--json")
        return errors if code else lines(output)[0]["label"]

    assert "failed with status 1" in label_with(0)
    assert not list(tmp_path.rglob("rows.jsonl"))
    assert [label_with(label) for label in (1, 1, 2)] == ["1", "1", "2"]
    assert "it wrote rows.jsonl" in label_with(2, "other.jsonl")
    (tmp_path / "my script.py").write_text(PREPARE)
    assert tandem("run", "--data.train=prepared:rows.jsonl", *settings, "--dry-run")[0] == 0
    assert (tmp_path / "calls").read_text() == "xxx"


def test_a_hub_dataset_is_downloaded_as_far_as_its_slice_reaches_and_then_needs_no_hub(user, qwen):
    (repo := user.folder / "repo").mkdir()
    for shard, name in enumerate(["train-0", "train-1", "train-2", "test-0"]):
        pq.write_table(pa.table({"prompt": ["a", "b"], "label": [2 * shard, 2 * shard + 1]}), repo / f"{name}.parquet")
    hub = fakes.hub({"datasets/some/one": repo})
    with serving(hub) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": user.folder / "hf", "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None}
        online = user.tandem("data", "some/one@[1:3]", "--model", qwen, "--json", **env)
        absent = user.tandem("data", "some/other", "--model", qwen, **env)
    offline = user.tandem("data", "some/one@[1:3]", "--model", qwen, "--json")
    assert [[line["label"] for line in lines(succeeded(each).stdout)] for each in (online, offline)] == [["1", "2"]] * 2
    assert {path[-15:] for _, path in hub.requests if path.endswith("parquet")} == {
        "train-0.parquet",
        "train-1.parquet",
    }
    assert (absent.returncode, "some/other is no file, and could not be downloaded" in absent.stderr) == (2, True)


def test_a_datasets_card_says_which_files_a_subset_and_a_split_have():
    names = [f"{subset}/{split}-00000.parquet" for subset in ("main", "socratic") for split in ("test", "train")]
    card = [
        {"config_name": subset, "data_files": [{"split": s, "path": f"{subset}/{s}-*"} for s in ("train", "test")]}
        for subset in ("main", "socratic")
    ]
    assert choose_files("a/b", names, card, ["socratic", "test"], False) == names[2:3]
    assert choose_files("a/b", names, card, ["main"], True) == names[1:2]
    assert choose_files("a/b", names, card[:1], ["test"], False) == names[:1]
    assert choose_files("a/b", ["test.jsonl"], [{}], [], True) == ["test.jsonl"]
    with pytest.raises(InputError, match="subsets main, socratic"):
        choose_files("a/b", names, card, [], True)
    with pytest.raises(InputError, match="splits train, test"):  # Evaluating on the training split is no default.
        choose_files("a/b", names, card, ["main"], False)


@pytest.mark.parametrize("name", experiments())
def test_a_recipe_is_listed_and_passes_its_dry_run_on_its_hardware(name, user, tandem, models):
    hardware = experiments()[name].read_text().splitlines()[1].removeprefix("# ")
    assert (hardware.startswith("Hardware: "), hardware in tandem("experiments")[1]) == (True, True)
    one_gpu = ["--cluster.hardware=H100", "--cluster.gpus_per_node=1"] * ("one GPU" in hardware)
    one_gpu += ["--cluster.hardware=H100", "--cluster.gpus_per_node=3", "--teacher.model=smollm2"] * (name == "distill")
    if name == "pictures":  # SmolVLM's files are only on the Hub, so a tiny model stands in.
        model = shutil.copytree(models("qwen2_5_vl"), user.folder / "model")
        tiny.edit_json(model / "preprocessor_config.json", do_image_splitting=True)
        one_gpu += ["--model", model]
    result = succeeded(user.tandem("run", name, *one_gpu, "--run.tag=lr2", "--dry-run", "--json"))
    report = json.loads(result.stdout)
    assert (report["layout"]["device"], "WARNING" in result.stderr) == ("cuda", False)
    assert report["config"]["run"]["dir"] == str(user.folder / f"runs/{name}-lr2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dotenv_as_people_save_it(encoding, tmp_path):
    text = "# keys\r\n\r\nexport A=1 \r\nB = 'x # y'\r\nC=\"é\" # why\r\nD=\r\nE=a=$b"
    (tmp_path / ".env").write_bytes(text.encode(encoding))
    assert dotenv_file.read(tmp_path / ".env") == {"A": "1", "B": "x # y", "C": "é", "D": "", "E": "a=$b"}


@pytest.mark.parametrize("line", ["hunter2", 'B="hunter2', "B: hunter2"])
def test_a_broken_dotenv_is_named_without_its_text(line, tandem, tmp_path):
    (tmp_path / ".env").write_text(f"A=1\n\n{line}\n")
    code, _, errors = tandem("experiments")
    assert (code, ".env, line 3" in errors, "hunter2" in errors) == (2, True, False)


@pytest.mark.parametrize(
    "names",
    [
        "training.jsonl testing.jsonl",
        "my_train_v2.csv dev.csv eval-1.csv contest.csv",
        "train/a.jsonl train/test.jsonl valid_set/b.jsonl",
        "data/train-00000-of-00001.parquet data/hard_test-00000-of-00001-ab.parquet test.jsonl",
        "constraints.jsonl Train.jsonl config.json .old/train.jsonl",
        "v1/train2.json v1/val.json",
    ],
)
def test_splits_are_those_that_datasets_finds(names, tmp_path):
    for name in (names := sorted(names.split())):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), base_path=str(tmp_path))
    for split, files in theirs.items():
        ours = choose_files("a/b", names, [{}], [str(split)], True)
        assert [str(tmp_path / name) for name in ours] == sorted(files)


def test_score_hands_a_slime_hook_the_args_of_a_run(tandem, tmp_path):
    (tmp_path / "r.py").write_text("def f(args, sample): return args.rollout_temperature + len(args.word)")
    write_lines(tmp_path / "x.jsonl", [{"response": "1", "label": "1"}])
    words = ["--reward.name", "r.py:f", "--rollout.temperature", 0.5, "--hook_args.word", "abc", "--json"]
    assert lines(tandem("score", "x.jsonl", *words)[1])[0]["reward"] == 3.5


def test_the_dry_run_says_how_rows_were_read(tandem, tmp_path, qwen):
    write_lines(
        tmp_path / "x.jsonl", [{"prompt": "<|im_end|>", "label": 1, "system": "S"}, {"prompt": "a", "label": 1}]
    )
    said = tandem("run", "--model", qwen, "--data.train", "x.jsonl", "--rollout.max_tokens", 8, "--dry-run")[2]
    assert "a message spells <|im_end|>, which becomes that token" in said
    assert "In 1 of 2 prompts" in said
    assert "the column 'system' is a part of the conversation" in said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--data.ignore", "sytem"], "Did you mean system?"),
        (["--data.template", "qwen3.jinj"], "qwen3.jinj is no file"),
        (["--rollout.max_tokens", 100000, "--cluster.hardware", "H100"], "No prompt fits"),
    ],
)
def test_mistakes_show_without_a_tokenizer(words, said, tandem):
    code, _, errors = tandem("run", "--model", "qwen3-8B", "--random_weights", *words, "--dry-run")
    assert (code, said in errors) == (2, True), errors
