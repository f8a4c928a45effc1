"""Each digest covers what its process imports, according to grimp's import graph."""

import shutil

import grimp
import pytest

from tandem.system import paths
from tandem.system.code_digest import CODE, code_digest, source_files
from tests.commands import ROOT


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("actors", "tandem", cache_dir=None)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("actors", "tandem"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(paths, "CODE_ROOT", tmp_path)
    return tmp_path


@pytest.mark.parametrize("part", CODE)
def test_a_digest_covers_every_module_that_its_process_imports(part, graph):
    imported = graph.find_upstream_modules(CODE[part].replace("/", "."), as_package=True)
    files = (file.relative_to(paths.CODE_ROOT).with_suffix("") for file in source_files(part))
    assert "tandem.system.errors" in imported
    assert imported - {".".join(file.parts).removesuffix(".__init__") for file in files} == set()


@pytest.mark.parametrize("part", CODE)
def test_a_digest_covers_the_folders_whose_modules_are_found_by_listing_them(part):
    sources = source_files(part)
    folders = [file.parent for file, source in sources.items() if b"import pkgutil" in source]
    assert folders
    assert {file for folder in folders for file in folder.glob("*.py")} - sources.keys() == set()


def test_the_sessions_digest_covers_the_code_that_reads_and_checks_data():
    """A cached data set is checked again when this digest changes."""
    folders = [paths.CODE_ROOT / "tandem" / name for name in ("data", "rewards")]
    left_out = {file for folder in folders for file in folder.glob("*.py")} - source_files("session").keys()
    assert [file.name for file in left_out] == ["sandboxed.py"]  # It only runs inside the sandbox.


@pytest.mark.parametrize(
    ("folder", "changed", "unchanged"),
    [
        ("actors/trainer", "trainer", {"server", "session"}),
        ("tandem/algorithms", "trainer", {"server"}),
        ("tandem/batch", "trainer", {"server"}),
        ("tandem/rewards", "session", {"server"}),
        ("actors/compute", "server", set()),
    ],
)
def test_an_edit_restarts_the_servers_only_if_they_run_the_code(folder, changed, unchanged, checkout):
    before = {part: code_digest(part) for part in CODE}
    for file in (checkout / folder).rglob("*.py"):
        file.write_text(file.read_text() + "# An edit.\n")
    assert {part for part in (changed, *unchanged) if code_digest(part) != before[part]} == {changed}


def test_a_new_family_changes_the_trainers_digest(checkout):
    before = code_digest("trainer")
    shutil.copy(ROOT / "examples/extending/family.py", checkout / "tandem/models/families/mistral.py")
    assert code_digest("trainer") != before


def test_a_folder_that_is_gone_is_an_error(checkout):
    shutil.rmtree(checkout / "actors/engine")
    with pytest.raises(FileNotFoundError, match="actors/engine has no source files"):
        code_digest("server")
