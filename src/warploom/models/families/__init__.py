"""A function for each family of models, from Transformers' configuration to a `ModelSpec`."""

from importlib import import_module
from pkgutil import iter_modules

from warploom.models.families.registry import FAMILIES, architectures, describe

for _module in iter_modules(__path__):  # each registers its families
    import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES", "architectures", "describe"]
