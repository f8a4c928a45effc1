"""`tandem models`."""

from tandem.models.config import architecture_of
from tandem.models.families import FAMILIES
from tandem.models.scripts import ALIASES, all_scripts
from tandem.models.table import num_parameters


def listing() -> str:
    aliases = {name: f" ({alias})" for alias, name in ALIASES.items()}
    rows = []
    for script in all_scripts():
        model = architecture_of(script.config(), script.source)
        name = script.name + aliases.get(script.name, "")
        rows.append((FAMILIES[model.family].name, num_parameters(model), name, script.hub_id))
    lines = [f"{name:<26}{family:<13}{size / 1e9:>9.1f}B  {hub_id}" for family, size, name, hub_id in sorted(rows)]
    header = f"{'NAME':<26}{'FAMILY':<13}PARAMETERS  HUB ID"
    return "\n".join(
        [header, *lines, "", "Any other model of these families needs no script: give its Hub id or folder."]
    )
