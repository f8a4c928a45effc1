"""`tandem experiments`, `tandem models` and `tandem settings`."""

import json
from itertools import groupby

from pydantic.fields import FieldInfo

from driver.launchers.site import SiteSettings, settings_class
from driver.settings.launchers import LAUNCHERS
from driver.settings.load import experiments
from tandem.config.schema import KEYS, LEARNING, SERVING
from tandem.models.config import architecture_of
from tandem.models.families import FAMILIES
from tandem.models.scripts import ALIASES, all_scripts
from tandem.models.table import num_parameters
from tandem.system.text import read_text

INTRODUCTION = """\
# Settings

Later wins: these defaults, a YAML file or a named experiment, then `--dotted.key value`. In YAML a key is nested or
dotted. `null` unsets a key. Relative paths count from the folder in which the command is typed.

A key marked * changes what is learned: a run resumes with another value only under `--resume`. A change to
one marked † restarts the servers. Any other may change between two commands, and takes effect.
"""

SITES = """\
## Sites

These go with `--on`, in [`site.yaml`](launchers.md#site-settings) or as flags. In a flag, a list is words with shell
quoting. The first table holds for every launcher.
"""


def list_experiments() -> None:
    lines = []
    for name, path in experiments().items():  # A file's first two lines say what it does, and on what hardware.
        what, hardware = (line.removeprefix("# ") for line in read_text(path).splitlines()[:2])
        lines += [f"{name:<15}{what}", f"{'':<15}{hardware}"]
    print(*lines, "", f"`tandem run NAME` runs one. They are in {path.parent}.", sep="\n")


def list_models() -> None:
    aliases = {name: f" ({alias})" for alias, name in ALIASES.items()}
    rows = []
    for script in all_scripts():
        model = architecture_of(script.config(), script.source)
        name = script.name + aliases.get(script.name, "")
        rows.append((FAMILIES[model.family].name, num_parameters(model), name, script.hub_id))
    lines = [f"{name:<26}{family:<15}{size / 1e9:>9.1f}B  {hub_id}" for family, size, name, hub_id in sorted(rows)]
    header = f"{'NAME':<26}{'FAMILY':<15}PARAMETERS  HUB ID"
    print(header, *lines, "", "Any other model needs no script: give its Hub id or folder.", sep="\n")


def list_settings() -> None:
    lines = [INTRODUCTION]
    for section, keys in groupby(KEYS, key=lambda key: key.rpartition(".")[0]):
        lines += [f"## {section or 'Top level'}", "", *_table({key: KEYS[key] for key in keys})]
    lines += [SITES, *_table(shared := SiteSettings.model_fields)]
    for service in LAUNCHERS:
        site = settings_class(service)
        own = {f"{service}.{key}": field for key, field in site.model_fields.items() if key not in shared}
        lines += [f"### {service}", "", *_table(own)]
    print("\n".join(lines), end="")


def _table(fields: dict[str, FieldInfo]) -> list[str]:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in fields.items():
        mark = " *" if LEARNING in field.metadata else " †" if SERVING in field.metadata else ""
        lines.append(f"| `{key}`{mark} | {_default(field)} | {field.description} |")
    return [*lines, ""]


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default_factory or field.default in (None, {}, ()):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"
