"""A launcher is one new file and one line: the example, added to a copy of the checkout."""

import json
import shutil

import psutil
import pytest

from driver.staging.snapshot import TANDEM
from tests.commands import ROOT, User, alive, flags, steps_of, succeeded, wait_for
from tests.end_to_end.conftest import SECRETS, make_task


class Author(User):
    """Runs the copy that has the new launcher."""

    def tandem(self, *arguments, **env):
        return self.run("python", "-m", "driver", *arguments, **env)

    def status(self, run_dir):
        return json.loads(succeeded(self.tandem("status", run_dir, "--json")).stdout)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in TANDEM:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    shutil.copy(ROOT / "examples/extending/launcher.py", copy / "driver/launchers/local.py")
    names = copy / "driver/settings/launchers.py"
    names.write_text(names.read_text().replace('    "lepton",\n', '    "lepton",\n    "local",\n'))
    return copy


@pytest.fixture
def author(checkout, tmp_path):
    return Author(tmp_path, PYTHONPATH=checkout, **SECRETS)


def test_a_new_launcher_has_a_dry_run_a_site_section_and_flags(author, qwen):
    (author.folder / "site.yaml").write_text("local: {group: lab, nice: 3}\n")
    spec = json.loads(author.dry_run("--model", qwen, "--on", "local", "--local.name", "try")["files"]["order.json"])
    assert (spec["service"], spec["name"][:-6], spec["goes_on"]) == ("local", "n1-lab-try-", False)
    refused = author.tandem("run", "--model", qwen, "--on", "local", "--local.nice", 20)
    assert (refused.returncode, "local.nice is '20'" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "said"), [("--help", "Usage"), ("run --help", "local"), ("settings", "| `local.nice` | `10` |")]
)
def test_help_and_settings_know_it_and_import_no_sdk(arguments, said, author):
    result = succeeded(author.tandem(*arguments.split(), PYTHONPROFILEIMPORTTIME=1))
    imported = {line.split()[-1].partition(".")[0] for line in result.stderr.splitlines()}
    assert (said in result.stdout, "typer" in imported, imported & {"leptonai", "modal"}) == (True, True, set())


@pytest.mark.slow
def test_a_run_on_a_new_launcher_is_watched_stopped_and_finished(author, qwen):
    settings = make_task(author.folder, qwen) | {"run.steps": 100_000, "data.eval": "null"}
    settings |= {"env.REPORT_TO": author.folder / "env.json"}
    run = settings["run.dir"]
    succeeded(author.tandem("run", *flags(settings), "--on", "local", "--local.nice", 1, "--detach"))
    node = psutil.Process(int(author.status(run)["launch"]["id"]))
    try:
        wait_for(lambda: not alive(node.pid) or (run / "metrics.jsonl").exists(), 300)
        assert author.status(run)["state"] == "running", author.tandem("logs", run).stdout
        assert node.nice() == psutil.Process().nice() + 1
        assert "The run is stopped, with a checkpoint" in succeeded(author.tandem("stop", run)).stdout
        assert not alive(node.pid)
    finally:
        if alive(node.pid):
            node.terminate()

    steps = author.status(run)["checkpoint_step"] + 2
    succeeded(author.tandem("run", *flags(settings | {"run.steps": steps}), "--on", "local"))
    assert (author.status(run)["state"], steps_of(run)[-1]["step"]) == ("finished", steps)
    assert f"step {steps}/{steps}" in succeeded(author.tandem("logs", run)).stdout
    seen = json.loads((author.folder / "env.json").read_text())
    assert seen["PYTHONPATH"].startswith(f"{author.home}/staged/")
