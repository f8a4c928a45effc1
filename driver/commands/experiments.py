"""The list of recipes. Each file's first two lines say what it does, and on what."""

from driver.settings.load import experiments
from tandem.system.text import read_text


def listing() -> str:
    lines = []
    for name, path in experiments().items():
        what, hardware = (line.removeprefix("# ") for line in read_text(path).splitlines()[:2])
        lines += [f"{name:<15}{what}", f"{'':<15}{hardware}"]
    return "\n".join([*lines, "", f"`tandem run NAME` runs one. They are in {path.parent}."])
