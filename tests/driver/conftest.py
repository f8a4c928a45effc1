import os

import pytest

from driver.commands import main
from tests.commands import shell_env


@pytest.fixture
def tandem(tmp_path, monkeypatch, capsys):
    """In this process. Gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", shell_env(TANDEM_HOME=tmp_path / "home"))

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main.main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run
