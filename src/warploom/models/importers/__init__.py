"""Quantised checkpoints: a module for each `quant_method`, whose `rules` say how each matrix is stored."""

import json
import re
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers.utils.hub import cached_file

from warploom.formats.chunks import check_finite
from warploom.formats.format import Shape
from warploom.formats.packed import PackedWeight
from warploom.models.importers import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from warploom.models.importers.layout import Layout, Rule, Settings, given, one_of
from warploom.runtime.checks import FLOATS

IMPORTERS: dict[str, Callable[[Settings], list[Rule]]] = {
    "gptq": gptq.rules,
    "awq": awq.rules,
    "compressed-tensors": compressed_tensors.rules,
    "fp8": fp8.rules,
    "modelopt": modelopt.rules,
    "mxfp4": mxfp4.rules,
}
# Files in which tools leave their settings, besides config.json or in its place.
_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json", "modelopt": "hf_quant_config.json"}


class Quantized(NamedTuple):
    """A matrix whose tensors are all there, with the right dtypes and shapes. Its methods `read` them by their keys."""

    name: str
    layout: Layout
    keys: dict[str, str]  # by role
    shape: Shape

    def check(self, read: Callable[[str], Tensor]) -> None:
        """The numbers in the small ones."""
        tensors = {role: read(key) for role, key in list(self.keys.items())[1:]}
        for role, tensor in tensors.items():
            if tensor.is_floating_point():
                check_finite(self.keys[role], tensor)
        try:
            self.layout.check(tensors, self.shape)
        except ValueError as error:
            raise ValueError(f"{self.name.removesuffix('.weight')}: {error}") from error

    def pack(self, read: Callable[[str], Tensor]) -> PackedWeight:
        try:
            return self.layout.pack({role: read(key) for role, key in self.keys.items()}, self.shape)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error


def _key(name: str, role: str) -> str:
    """The tensors of a weight that is no module's, as experts' may be, extend its own name."""
    if name.endswith(".weight"):
        return name.removesuffix("weight") + role
    return name + role.removeprefix("weight") if role.startswith("weight") else f"{name}_{role}"


class Importer:
    def __init__(self, method: str, rules: list[Rule]) -> None:
        self.method, self._rules = method, rules
        self._layouts = [rule.layout for rule in rules if rule.layout]
        self.schemes = sorted({layout.scheme for layout in self._layouts})
        self.k_block = max((layout.k_block for layout in self._layouts), default=Layout.k_block)

    def _layout(self, module: str, alias: str | None) -> Layout | None:
        """Only the name in the files can exclude a module: Mixtral's "gate" is no ban on what we call gate_proj."""
        for pattern, layout in self._rules:
            if pattern.match(alias or module) or (layout and pattern.match(module)):
                return layout
        return None

    def find(self, name: str, tensors: Mapping[str, Any], shape: Shape, alias: str | None = None) -> Quantized | None:
        """None if the weight is missing or plain, which it may be whatever the configuration says.

        tensors: by their full names. Only their dtypes and shapes are read.
        alias: what the files call the weight's module, if its tensors have been renamed.
        """
        if len(shape) < 2 or (name in tensors and tensors[name].dtype in FLOATS):
            return None
        if not (layout := self._layout(name.removesuffix(".weight"), alias)):
            for key in (_key(name, next(iter(each.roles(shape)))) for each in self._layouts):
                if key in tensors:
                    raise ValueError(f"{key} is {tensors[key].dtype}, but the configuration leaves it in 16 bits")
            return None
        keys = {}
        for role, (dtypes, shapes, required, synonyms) in layout.roles(shape).items():
            choices = [_key(name, each) for each in (role, *synonyms)]
            if not (key := next((each for each in choices if each in tensors), "")):
                if required:
                    raise ValueError(f"{' or '.join(choices)} is missing, which {self.method} needs")
                continue
            if (dtype := tensors[key].dtype) not in dtypes:
                raise ValueError(f"{key} is {dtype}, but the configuration's is {' or '.join(map(str, dtypes))}")
            if (stored := tuple(tensors[key].shape)) not in shapes:
                wanted = " or ".join(str(list(each)) for each in shapes)
                raise ValueError(f"{key} has shape {list(stored)}, but the configuration's is {wanted}")
            keys[role] = key
        return Quantized(name, layout, keys, tuple(shape))


def _file(folder: str, name: str, revision: str | None) -> Settings | None:
    quiet = {f"_raise_exceptions_for_{each}": False for each in ("missing_entries", "connection_errors", "gated_repo")}
    if not (path := cached_file(folder, name, revision=revision, **quiet)):
        return None
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its {name} is damaged: {error}") from error


def _settings(config: Any, folder: str | None, revision: str | None) -> Settings:
    """Those of config.json, and whatever a tool's own file adds."""
    places = product(("quantization_config", "compression_config"), (config, config.get_text_config()))
    found: Any = next(filter(None, (getattr(owner, key, None) for key, owner in places)), {})
    own = found if isinstance(found, dict) else found.to_dict()
    for method, name in _FILES.items() if folder else ():
        if given(own, "quant_method") in (method, None) and (more := _file(folder or "", name, revision)):
            own = {key: each for key, each in own.items() if each is not None}
            # Nothing in the tensors need show which of two versions of GPTQ is meant.
            if len(versions := {given(each, "checkpoint_format", "format") for each in (own, more)} - {None}) > 1:
                raise ValueError(f"config.json and {name} disagree on the checkpoint_format: {sorted(versions)}")
            return {"quant_method": method, **more, **own}
    return own


def find_importer(config: Any, folder: str | None = None, revision: str | None = None) -> Importer | None:
    """folder: the model's name or folder, where more settings may lie."""
    try:
        if not (settings := _settings(config, folder, revision)):
            return None
        method = one_of(settings, "quant_method", among=IMPORTERS)
        return Importer(method, IMPORTERS[method](settings))
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"cannot use the quantization_config of {folder or 'the model'}: {error}") from error
