"""The model families that Tandem trains. Each file here defines a `FAMILY`, and is found without being listed."""

import importlib
import pkgutil

from tandem.models.family import Family
from tandem.system.errors import InputError

FAMILIES: dict[str, Family] = {}
for module in (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)):
    types = getattr(getattr(module, "FAMILY", None), "model_types", None)
    if not isinstance(types, tuple | list) or FAMILIES.keys() & types:
        raise InputError(f"{module.__file__} needs a FAMILY, with a tuple of model_types that no other family has.")
    FAMILIES |= dict.fromkeys([*types, *[each.model_type for each in [module.FAMILY.wrapper] if each]], module.FAMILY)
