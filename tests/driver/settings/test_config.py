import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from driver.settings.load import RunRequest, parse
from tandem.config.sglang import as_arguments
from tandem.run.changes import learning_of
from tandem.system.errors import InputError
from tests.commands import flags


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flags_win_over_yaml_and_yaml_over_defaults(tmp_path):
    (tmp_path / "sweep.yaml").write_text("model: qwen\noptimizer:\n  lr: 1e-5\nrun.steps: 7\ndata:\n  train: x.jsonl\n")
    config = parse(["sweep.yaml", "--run.steps", "9", "--rollout.max-tokens=33", "--run.deterministic"]).config
    assert (config.optimizer.lr, config.run.steps, config.rollout.max_tokens) == (1e-5, 9, 33)
    assert config.run.deterministic
    assert config.rollout.samples == 8
    assert (config.run.dir, config.data.train) == (tmp_path / "runs/sweep", str(tmp_path / "x.jsonl"))


def test_sources_and_evaluation_sets_have_settings_of_their_own(tmp_path):
    sources = "data:\n  sources:\n    math: m.jsonl\n    code: {data: c.jsonl, reward: code}"
    (tmp_path / "mix.yaml").write_text(f"model: qwen\nrollout.agent: a.b:c\n{sources}")
    given = {"data.sources.math.weight": 3, "data.sources.math.agent": "none", "data.sources.code.max-tokens": 99}
    given |= {"eval.sets.code": "e.jsonl", "eval.sets.aime.2024": "a.jsonl", "eval.sets.aime.2024.reward": "g.py:f"}
    request = parse(["mix.yaml", *flags(given), "--rollout.stop", "[DONE]", "--reward.on_failure", "skip"])
    config = request.config
    found = [(each.reward, each.agent, each.max_tokens, each.weight) for each in config.tasks]
    code, rest = ("code", "a.b:c", 99, 1), (f"{tmp_path}/g.py:f", "a.b:c", 256, 1)
    assert found == [code, ("first_number", None, 256, 3), code, rest]
    assert (config.rollout.stop, config.reward.on_failure, config.data.eval) == (("[DONE]",), None, None)
    assert parse(request.arguments()).config == config


def test_the_end_of_any_rewards_url_and_of_the_judges_and_the_webhooks_is_hidden():
    given = {
        "data.sources.a": "a.jsonl",
        "data.sources.a.reward": "http://a/made-up-1",
        "judge.url": "http://b/made-up-2",
        "run.webhook": "https://d/services/made-up-4",
    }
    request = parse(["--model=qwen", *flags(given), "--eval.sets.b=b.jsonl", "--eval.sets.b.reward=http://c/made-up-3"])
    assert ("made-up" in str(request.arguments()), str(request.secrets).count("made-up")) == (False, 4)


@pytest.mark.parametrize(
    "start", ["htp://a/", "a/", "http://a:91o1/", "http://a:99999/", "http://[::1/", "http://u@a/", "http://a/ "]
)
def test_a_mistyped_webhook_is_refused_and_not_shown(start):
    with pytest.raises(
        InputError, match=r"^run.webhook should look like https://HOST/PATH, with no spaces and no login.$"
    ):
        parse(["--model=qwen", "--run.webhook", f"{start}made-up"])


def test_the_built_in_tasks_settings_stay_out_of_a_run_on_other_data():
    built_in, own = parse(["--model", "qwen"]).config, parse(["--model", "qwen", "--data.train", "x.jsonl"]).config
    assert (built_in.rollout.max_tokens, built_in.data.eval) == (8, "builtin:lookup-eval")
    assert (own.rollout.max_tokens, own.data.eval, own.optimizer.lr) == (256, None, 1e-6)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["--model", "qwen"], "qwen"),
        (["--model", "a/b-c", "--run.tag", "007"], "b-c-007"),
        (["--model", "/models/m/"], "m"),
        (["lookup", "--model", "qwen"], "lookup"),
    ],
)
def test_the_run_folder_is_named_after_the_experiment_or_the_model(arguments, name, tmp_path):
    assert parse(arguments).config.run.dir == tmp_path / "runs" / name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--optimiser.lr", "1"], "Did you mean optimizer.lr"),
        (["--data.sources.a", "a.jsonl", "--data.sources.a.wieght", "3"], "Did you mean weight"),
        (["--data.sources.a.weight", "3"], "data.sources.a.data is missing"),
        (["--data.sources.a", "a.jsonl", "--data.train", "b.jsonl"], "not both"),
        (["--reward.name", "judge"], "needs judge.model"),
        (["--lr", "1"], "Did you mean critic.lr or optimizer.lr"),
        (["--optimizer.lr", "fast"], "optimizer.lr is 'fast'"),
        (["--optimizer.lr", "nan"], "finite"),
        (["--run.steps", "0"], "run.steps is '0', but it should be greater"),
        (["--run.steps"], "--run.steps needs a value"),
        (["--run.dir", ""], "--run.dir needs a value"),
        (["--run.tag", "../x"], "run.tag"),
        (["--rollout.tp", "2,2", "--rollout.servers", "3"], "2 sizes, but rollout.servers is 3"),
        (["--rollout.urls", "host:30000"], "should look like http://HOST:PORT"),
        (["--rollout.urls", "http://a:1,http://a:1/"], "names a server twice"),
        (["--rollout.urls", "http://me:hunter2@a:1"], "^rollout.urls can't hold a login[^2]*$"),
        (["--rollout.sglang.tp-size", "2"], "can't hold tp_size: Tandem sets that from rollout.tp"),
        (["--rollout.sglang.api_key", "hunter2"], "^rollout.sglang can't hold api_key[^2]*$"),
        (["--rollout.sglang", "a=1"], "takes a JSON object"),
        (["--reward.name", "http://me:hunter2@a/score"], "^A reward's URL can't hold a login[^2]*$"),
        (["--rollout.samples", "1"], "must be at least 2"),
        (["--algorithm.name", "sft", "--algorithm.tis", "2"], "tis has no meaning in SFT"),
        (["--data.train", "prepared:x.jsonl"], "no data.prepare"),
        (["--data.train", "x.jsonl", "--eval.only"], "nothing to evaluate on"),
        (["--eval.sets.a", '{"data": "x.jsonl", "sample": 4}'], "eval.sets.a.sample"),
        (["--cluster.hardware", "A1000"], "H100, H200"),
        (["--run.steps", "1", "2"], "neither a YAML file nor an experiment"),
        (["--extra-env-vars", "A=1", "HF_TOKEN=hunter2"], r"^Unexpected argument HF_TOKEN=\.\.\. [^2]*$"),
        (["--env.CUDA_VISIBLE_DEVICES", "1"], "Ray sets"),
        (["--model", "x" * 300], "File name too long"),
        (["-x"], "Unexpected argument"),
    ],
)
def test_a_wrong_flag_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        parse(["--model", "qwen", *arguments])


def test_a_model_is_required():
    with pytest.raises(InputError, match="--model"):
        parse([])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nrun:\n  step: 3\n", "run.step in .*Did you mean run.steps"),
        ("model: a\nmodel: b\n", "line 2: `model` is given twice"),
        ("model: a\nrun:\n\tsteps: 3\n", "line 3"),
        ("model: a\nrun: 3\n", "`run` is a section"),
        ("- model\n", "key: value"),
        ("model: a\nenv: [A]\n", "`env` should hold"),
    ],
)
def test_a_wrong_file_is_named(text, message, tmp_path):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse(["x.yaml"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "x.yaml").write_bytes("model: qwen\r\nrun:\r\n  steps: 3\r\n".encode(encoding))
    assert parse(["x.yaml"]).config.run.steps == 3


def test_extra_variables_go_on_top_and_secrets_stay_out_of_the_config(tmp_path):
    (tmp_path / "x.yaml").write_text("model: qwen\nenv:\n  A: 1\n  B: true\n  C: yaml\n  HF_TOKEN: hunter2\n")
    request = parse(
        [
            "x.yaml",
            "--extra-env-vars",
            "C=extra MY_API_KEY=hunter3",
            "--env.C",
            "flag",
            "--env.D",
            "d",
            "--public",
            "C,D",
        ]
    )
    assert request.config.env == {"A": "1", "B": "true", "C": "extra", "D": "d"}
    assert request.secrets == {"HF_TOKEN": "hunter2", "MY_API_KEY": "hunter3"}
    assert "hunter" not in repr(request) + "".join(request.arguments())


def test_sglangs_options_merge_and_become_its_flags(tmp_path):
    (tmp_path / "x.yaml").write_text(
        "model: qwen\nrollout:\n  sglang:\n    page-size: 16\n    a: true\n    o: {x: 1}\n"
    )
    typed = "x.yaml --rollout.sglang.page_size 64 --rollout.sglang.a false --rollout.sglang.b --rollout.sglang.bs [1,2]"
    request = parse([*typed.split(), "--rollout.sglang.name=-a b"])
    assert as_arguments(request.config.rollout.sglang) == [
        "--page-size=64",
        '--o={"x": 1}',
        "--b",
        "--bs",
        "1",
        "2",
        "--name=-a b",
    ]
    assert parse(request.arguments()).config == request.config


text = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)


@given(key=text, value=text, lr=st.floats(0, 1), shuffle=st.booleans())
def test_the_jobs_arguments_give_the_same_config(key, value, lr, shuffle):
    typed = [f"--data.prompt_key={key}", f"--env.A={value}", f"--optimizer.lr={lr}", f"--data.shuffle={shuffle}"]
    typed += [f"--rollout.sglang.a={value}", "--rollout.tp=2,1", "--rollout.urls=http://a:1,http://[::1]:2"]
    typed += ["--reward.add.my-file.py:f=0.5", "--eval.sets.a-1=b/c:test@[:2]", "--data.prepare=a 'b c' {output}"]
    typed += ['--data.tools=[{"name": "a"}]', f"--data.template_options.a={value}"]
    request = parse(["--model", "qwen", "--data.eval", "null", "--resume", "--public=A", *typed])
    assert (request.config.data.prompt_key, request.config.data.eval) == (key, None)
    again = parse(request.arguments())
    assert (again.config, again.resume) == (request.config, True)


@pytest.mark.parametrize("text", ['""', '"null"', '"true"', '"[1]"', '" "', '"--x"', "null"])
def test_text_reaches_the_job_as_it_was_written(text, tmp_path):
    (tmp_path / "x.yaml").write_text(f"model: qwen\ndata:\n  system: {text}\n  prefill: {text}\n  label_key: {text}")
    request = parse(["x.yaml"])
    assert request.config.data.system == json.loads(text)
    assert parse(request.arguments()).config == request.config


def test_a_key_given_twice_is_said(tmp_path):
    request = parse(["--model", "qwen", "--run.steps", "3", "--run.steps=5", "--run.seed", "1", "--run.seed", "1"])
    assert (request.config.run.steps, request.notes) == (
        5,
        ("--run.steps is given more than once. Its last value holds.",),
    )
    (tmp_path / "x.yaml").write_text("model: qwen\nrun.steps: 3\nrun:\n  steps: 5")
    with pytest.raises(InputError, match=r"`run.steps` is given twice"):
        parse(["x.yaml"])
    with pytest.raises(InputError, match="A is given twice"):
        parse(["--model", "qwen", "--extra-env-vars", '{"A": 1, "A": 2}'])


def test_what_format_1_recorded_in_the_open_counts_as_the_same_once_hidden():
    url = "http://judge/score?key=abc"
    config = parse(
        ["--model=qwen", f"--reward.name={url}", "--hook_args.style=short", "--hook_args.api_key=new"]
    ).config
    recorded = {"hook_args": {"style": "short", "api_key": "old"}}
    assert learning_of({"learning": recorded}, ())["hook_args"] == {"style": config.hook_args["style"]}
    with pytest.raises(InputError, match=r"hook_args.api_key, hook_args.style, reward.name was hidden"):
        parse(RunRequest(config).arguments())
