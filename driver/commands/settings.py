"""The settings reference, from the schema. `tandem settings` prints it, and docs/settings.md is a copy."""

import json
from itertools import groupby

from pydantic.fields import FieldInfo

from driver.launchers.site import SiteSettings, settings_class
from driver.settings.launchers import LAUNCHERS
from tandem.config.schema import KEYS, LEARNING, SERVING

INTRODUCTION = """\
# Settings

Later wins: these defaults, a YAML file or a named experiment, then `--dotted.key value`. In YAML a key is nested or
dotted. `null` unsets a key. Relative paths count from the folder in which the command is typed.

A key marked * changes what is learned: a run resumes with another value only under `--resume`. A change to
one marked † restarts the servers. Any other may change between two commands, and takes effect.
"""


SITES = """\
## Sites

These go with `--on`, in [`site.yaml`](clusters.md#the-site) or as flags. In a flag, a list is words with shell
quoting. The first table holds for every launcher.
"""


def reference() -> str:
    lines = [INTRODUCTION]
    for section, keys in groupby(KEYS, key=lambda key: key.rpartition(".")[0]):
        lines += [f"## {section or 'Top level'}", "", *_table({key: KEYS[key] for key in keys})]
    lines += [SITES, *_table(shared := SiteSettings.model_fields)]
    for service in LAUNCHERS:
        site = settings_class(service)
        own = {f"{service}.{key}": field for key, field in site.model_fields.items() if key not in shared}
        lines += [f"### {service}", "", *_table(own)]
    return "\n".join(lines)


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
