"""The model families that Tandem trains. Each file here defines a `FAMILY`, and is found without being listed."""

import importlib
import pkgutil

from tandem.models.family import Family

_FOUND = [importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {model_type: family for family in _FOUND for model_type in family.model_types}
