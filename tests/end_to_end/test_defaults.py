"""With default settings, a run leaks no secret or text, and its model and data keep what they need."""

import json
import secrets
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import transformers

from tests import tiny, wandb_files
from tests.commands import flags, read_lines, serving, succeeded, write_lines

VARIABLES = [
    "DB_PASS",
    "JUDGE_AUTH",
    "GITHUB_TOKEN_RO",
    "DSN",
    "COOKIE",
    "X",
    "MODE",
    "HF_PASS",
    "NCCL_SECRET",
    "PGPW",
    "license",
    "WEBHOOK",
]
ARGUMENTS = ["api_key", "auth", "judge", "pw", "endpoint", "bearer", "headers", "note"]
HOOK = """
import json, os, pathlib

async def reward(args, sample):
    pathlib.Path(args.seen).write_text(json.dumps([vars(args), dict(os.environ)], default=str))
    return sample.tokens[-1] % 2
"""


@pytest.mark.services
def test_a_planted_value_reaches_the_users_code_and_no_file_and_the_run_resumes(drill):
    planted, asked = (
        {name: secrets.token_hex(6) + "z" for name in (*VARIABLES, *ARGUMENTS, "path", "query", "bearer key")},
        [],
    )

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_response(503 if len(asked) == 1 else 200)
            self.end_headers()
            self.wfile.write(f"No {self.path} for {self.headers}".encode() if len(asked) == 1 else b"0.5")

        def log_message(self, *_):
            pass

    (drill.task / "hook.py").write_text(HOOK)
    drill.settings |= {f"env.{name}": planted[name] for name in VARIABLES}
    drill.settings |= {f"hook_args.{name}": planted[name] for name in ARGUMENTS}
    drill.settings |= {"hook_args.headers": json.dumps({"a": [planted["headers"]]}), "wandb.mode": "offline"}
    drill.settings |= {"hook_args.seen": (seen := drill.task / "seen.json"), "run.steps": 1}
    drill.env = {"TANDEM_REWARD_KEY": planted["bearer key"]}
    with serving(Judge) as url:
        path = f"/v1/{planted['path']}/score?k={planted['query']}"
        drill.settings |= {"reward.name": url + path, f"reward.add.{drill.task}/hook.py:reward": 1}
        shown = [drill.run(), json.dumps(drill.user.dry_run(*flags(drill.settings)))]
        drill.settings |= {"run.steps": 2, "wandb.mode": "disabled"}
        shown.append(drill.run())
        assert "Resuming after step 1" in shown[-1]
        again = succeeded(drill.user.tandem("run", drill.dir / "config.yaml", "--run.dir=copy", "--dry-run"))
    assert set(asked) == {path}
    arguments, env = json.loads(seen.read_text())
    assert {name: env[name] for name in VARIABLES}.items() <= planted.items()
    assert [name for name in ARGUMENTS if planted[name] not in str(arguments[name])] == []

    job_logs = list(Path(drill.user.head()["temp_dir"]).glob("**/job-driver*"))
    assert job_logs
    files = [*drill.dir.rglob("*"), *job_logs]
    shown += [again.stdout, succeeded(drill.user.ray("job", "list")).stdout]
    shown += [path.read_bytes().decode("latin-1") for path in files if path.is_file()]
    assert [name for name, value in planted.items() if any(value in each for each in shown)] == []
    assert str(drill.faults) not in (drill.dir / "report.html").read_text()  # Not even one that is public.


@pytest.mark.slow
def test_a_base_model_is_exported_with_the_template_and_the_end_that_it_learned(drill, tmp_path):
    base = tiny.save_model(tmp_path / "base", eos_token_id=0)
    tiny.edit_json(base / "tokenizer_config.json", eos_token="<|endoftext|>")
    template = (base / "chat_template.jinja").rename(tmp_path / "chat.jinja")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    settings = {"model": base, "run.dir": drill.dir, "run.steps": 1, "algorithm.name": "sft", "rollout.prompts": 2}
    drill.settings = settings | {"data.train": write_lines(tmp_path / "rows.jsonl", [{"prompt": messages}] * 2)}
    refusal = drill.run(code=2)
    assert ("--data.template" in refusal, "chat_template false" in refusal) == (True, False)
    drill.run("--data.template", template)
    succeeded(drill.user.tandem("export", drill.dir, tmp_path / "again"))
    for folder in (drill.dir / "hf", tmp_path / "again"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template.read_text()
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.END, 0]


@pytest.mark.slow
def test_a_late_row_that_the_template_refuses_costs_only_itself(drill, tmp_path):
    template = tmp_path / "strict.jinja"
    template.write_text("{% if messages[0].content == 'bad' %}{{ raise_exception('No.') }}{% endif %}" + tiny.CHATML)
    rows = [{"prompt": "bad" if number == 1001 else "a", "label": "b"} for number in range(1010)]
    drill.settings = {"model": drill.settings["model"], "run.dir": drill.dir, "run.steps": 2, "algorithm.name": "sft"}
    drill.settings |= {"data.train": write_lines(tmp_path / "rows.jsonl", rows), "data.template": template}
    drill.run("--data.shuffle=false", "--rollout.prompts=504")
    assert "line 1002: the model's chat template refuses" in (drill.dir / "logs/session.log").read_text()
    assert [line["dropped_prompts"] for line in read_lines(drill.dir / "metrics.jsonl")] == [0, 1]


@pytest.mark.slow
def test_a_key_alone_sends_no_text(drill):
    class Down(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(503)

        def log_message(self, *_):
            pass

    with serving(Down) as url:  # What it would have got is then kept in files.
        drill.env = {"WANDB_MODE": None, "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40}
        drill.env |= dict.fromkeys(("HTTP_PROXY", "http_proxy", "HTTPS_PROXY"))
        drill.run("--data.system", "Our own words")
    [folder] = drill.dir.glob("wandb/offline-run-*")
    assert len([row for row in wandb_files.history(folder) if "reward" in row]) == 6
    sent = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert (b"Say train" in sent, b"Our own words" in sent) == (False, False)
