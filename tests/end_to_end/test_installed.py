"""Away from the checkout: installed by pip, and sent to a cluster that sees none of our files."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.commands import ROOT, flags, steps_of, succeeded
from tests.end_to_end.conftest import make_task
from tests.end_to_end.drill import FINAL
from tests.end_to_end.test_launch import variables_in
from tests.end_to_end.test_other_clusters import visitor  # noqa: F401 (a fixture)

ALONE = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def copy_of_checkout(folder):
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    for name in filter(lambda each: (ROOT / each).exists(), files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    return folder


def venv_without_tandem(folder):
    """It borrows this one's dependencies. The editable install is in a .pth file there, which is not read."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", *ALONE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_that_a_run_reads_and_takes_no_name_of_the_users(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"actors", "driver", "tandem"}
    shipped = [
        ROOT / "train.py",
        *(each for name in ("tools", "scripts", "experiments") for each in ROOT.glob(f"{name}/**/*.*")),
    ]
    expected = {f"tandem/_shipped/{each.relative_to(ROOT)}" for each in shipped if each.suffix != ".pyc"}
    assert expected | {f"tandem/report/page.{kind}" for kind in ("html", "css", "js")} <= names


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_trains_from_a_folder_with_its_own_train_py(source, wheel, user, qwen, unbroken):
    python, what = venv_without_tandem(user.folder / "venv"), wheel
    if source == "git":
        repo = copy_of_checkout(user.folder / "repo")
        commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@example.com commit -qm all"
        subprocess.run(commit, shell=True, cwd=repo, check=True)
        what = f"git+{repo.as_uri()}"
    user.env = {name: value for name, value in user.env.items() if name != "PYTHONPATH"}
    succeeded(user.run(python, "-m", "pip", "install", "--ignore-installed", *ALONE, what))
    (user.folder / "tools").mkdir()
    for own in ("train.py", "tools/__init__.py", "tools/convert_hf_to_torch_dist.py"):
        (user.folder / own).write_text("raise SystemExit('This is the user\\'s own.')")

    assert str(python.parent.parent) in succeeded(user.run(python, "-c", "import tandem; print(tandem)")).stdout
    assert "gsm8k" in succeeded(user.run(python.with_name("tandem"), "experiments")).stdout
    succeeded(user.run(python, "-m", "driver.execute", *flags(settings := make_task(user.folder, qwen))))
    assert (settings["run.dir"] / FINAL).read_bytes() == (unbroken / FINAL).read_bytes()
    assert (settings["run.dir"] / "report.html").exists()


@pytest.mark.slow
def test_a_cluster_without_our_disk_gets_the_code_the_reward_and_the_data(visitor, qwen, unbroken, tmp_path):  # noqa: F811
    """The driver has its files in a mount namespace of its own, and the cluster's Python has no Tandem."""
    if os.geteuid():
        pytest.skip("needs root")
    (laptop := tmp_path / "laptop").mkdir()
    settings = make_task(laptop, qwen) | {"run.dir": tmp_path / "run", "cluster.gpus_per_node": 0}
    settings |= {"cluster.address": visitor.dashboard, "cluster.python": venv_without_tandem(tmp_path / "venv")}
    (laptop / "task/reward.py").rename(laptop / "task/beside.py")
    (laptop / "task/reward.py").write_text("from beside import even")
    copy_of_checkout(laptop / "checkout")
    laptop.rename(tmp_path / "disk")
    laptop.mkdir()
    script = f'mount --bind {tmp_path}/disk {laptop} && cd {laptop}/task && exec python -m driver.execute "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "-", *flags(settings)]
    succeeded(visitor.run(*command, PYTHONPATH=laptop / "checkout"))
    assert (len(steps_of(tmp_path / "run")), list(laptop.iterdir())) == (6, [])
    assert (tmp_path / "run" / FINAL).read_bytes() == (unbroken / FINAL).read_bytes()
    assert "working_dir_files" not in (saved := (tmp_path / "run/config.yaml").read_text())
    assert (f"{laptop}/task/reward.py:even" in saved, f"{laptop}/task/train.jsonl" in saved) == (True, True)
    assert "working_dir_files" in variables_in(tmp_path / "run/logs/trainer-0.log")["PYTHONPATH"]
