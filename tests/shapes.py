from functools import cache

from tandem.models.config import architecture_of
from tandem.models.scripts import find_script


@cache
def shape_of(name):
    """Of one of `scripts/models/`."""
    script = find_script(name)
    return architecture_of(script.config(), script.source)
