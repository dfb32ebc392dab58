"""A name or folder of safetensors, as a source of weights."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, find_adapter_config_file
from transformers.utils.hub import cached_file, cached_files

from warploom.formats.packed import Weight
from warploom.models.families import FAMILIES, architectures, describe
from warploom.models.importers import find_importer
from warploom.models.spec import Param, unsupported
from warploom.models.weights import dequantized, stacked
from warploom.runtime.target import checked_device


class _Stored(NamedTuple):
    file: str
    key: str
    dtype: str


class Checkpoint:
    """It fetches no weights until it needs them, and then checks every name before it reads one."""

    module = None

    def __init__(self, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
        """device: where the weights go, by default the current GPU. dtype: in place of the engine's choice."""
        if (Path(name).exists() or name.startswith((".", "/"))) and not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"model is {name!r}, which is not a folder with a config.json")
        self.name, self.device, self._dtype = name, device or checked_device(), dtype
        self.config = config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.spec, self.importer = describe(config), find_importer(config)
        if config.architectures and FAMILIES[config.model_type].architecture not in config.architectures:
            raise unsupported(config.architectures[0], architectures())
        self._embedding, self._head = self.spec.embedding.name, self.spec.head.weight

    @cached_property
    def dtype(self) -> torch.dtype:
        """On the CPU fp32, in which the references compute. On a GPU fp16 only if the model is known to fit it."""
        if self._dtype or self.device.type != "cuda":
            return self._dtype or torch.float32
        if self.spec.overflows_fp16:
            return torch.bfloat16
        if self.config.dtype is not None:
            return torch.float16 if self.config.dtype == torch.float16 else torch.bfloat16
        dtypes = {stored.dtype for stored in self._stored.values()}
        return torch.float16 if "F16" in dtypes and "BF16" not in dtypes else torch.bfloat16

    def _files(self) -> list[str]:
        """Those that `from_pretrained` would read."""
        if find_adapter_config_file(self.name):
            raise unsupported(f"the PEFT adapter that {self.name} holds: merge it first")
        chosen = getattr(self.config, "transformers_weights", None)
        if chosen and (Path(chosen).is_absolute() or ".." in Path(chosen).parts):
            raise ValueError(f"transformers_weights is {chosen!r}, which is not a file of {self.name}")
        for each in (choices := [chosen] if chosen else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]):
            if file := cached_file(self.name, each, _raise_exceptions_for_missing_entries=False):
                break
        else:
            raise OSError(f"{self.name} has {'no' if chosen else 'neither'} {' nor '.join(choices)}")
        if not each.endswith(".json"):
            return [file]
        try:
            parts = sorted(set(json.loads(Path(file).read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot load the weights of {self.name}: its {each} is damaged") from error
        return cached_files(self.name, parts) or []

    @contextlib.contextmanager
    def _opener(self) -> Iterator[Callable[[str], Any]]:
        """Files stay open for one weight only, since a mapping would come to hold the whole file."""

        @cache
        def opened(file: str) -> Any:
            try:
                return files.enter_context(safe_open(file, "pt"))
            except SafetensorError as error:
                raise ValueError(f"cannot load the weights of {self.name}: {Path(file).name}: {error}") from error

        with contextlib.ExitStack() as files:
            yield opened

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        """Every tensor, by the name that the spec gives it."""
        stored = {}
        with self._opener() as opened:
            for file in self._files():
                for key in opened(file).keys():  # noqa: SIM118  (it is no mapping)
                    name = key
                    for pattern, replacement in self.spec.renames:
                        name = re.sub(pattern, replacement, name)
                    if name == key or name not in stored:
                        stored[name] = _Stored(file, key, opened(file).get_slice(key).get_dtype())
        if self.spec.tied and (one := stored.get(self._embedding) or stored.get(self._head)):
            stored = {self._embedding: one, self._head: one} | stored
        names = [name for param in self.spec.params() for row in _names(param, stored) for name in row]
        wanted = {key for name in names for key in self._keys(name, stored)}
        if missing := wanted - stored.keys():
            raise ValueError(f"{self.name} lacks {len(missing)} of the model's weights, such as {min(missing)}")
        # Such as the scales of a quantised checkpoint that says so only in a file of its own.
        for name in sorted(stored.keys() - wanted):
            if name.startswith(("model.layers.", "lm_head.")) and not name.endswith("rotary_emb.inv_freq"):
                raise unsupported(f"{name}, which {self.name} holds but its config.json does not describe")
        return stored

    def _keys(self, name: str, stored: dict[str, _Stored]) -> list[str]:
        """The tensors that make a matrix, which is quantised if the checkpoint has any of them beside its own."""
        keys = self.importer.keys(name) if self.importer else []
        return keys if any(key in stored for key in keys if key != name) else [name]

    def _matrix(self, name: str, shape: tuple[int, ...], opened: Callable[[str], Any], fp32: bool = False) -> Weight:
        keys = self._keys(name, self._stored)
        tensors = [opened(file).get_tensor(key) for file, key, _ in map(self._stored.__getitem__, keys)]
        values, what = tensors[0], f"cannot load the weights of {self.name}: {self._stored[keys[0]].key}"
        if keys[0] == name and values.shape != shape:
            raise ValueError(f"{what} has shape {list(values.shape)}, but the configuration's is {list(shape)}")
        if self.importer and keys != [name]:
            try:
                return self.importer.weight(*tensors)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{what}: {error}") from error
        if values.element_size() == 1 or not values.is_floating_point():
            scales = self.importer.keys(name)[-1].rpartition(".")[2] if self.importer else "quantization_config"
            raise ValueError(f"{what} is {values.dtype}, and has no {scales}")
        dtype = torch.float32 if fp32 else self.dtype
        return values.to(dtype, copy=self.device.type == "cpu")  # or the engine would run on the file itself

    def read(self, param: Param) -> Weight:
        """Into the host's memory."""
        names, shape = _names(param, self._stored), param.shape
        with self._opener() as opened:
            if names != [[param.name]]:
                part = shape[1] // len(param.expert_parts), shape[2]
                return stacked([[self._matrix(name, part, opened) for name in row] for row in names], self.dtype)
            weight = self._matrix(param.name, shape, opened, param.fp32)
        return dequantized(weight, self.dtype) if param.name == self._embedding else weight

    def is_tied(self) -> bool:
        """As in Transformers, a head that is stored beside the embedding is tied only if the two are equal."""
        same = self._stored[self._embedding] == self._stored[self._head]
        if same or not self.spec.tied or self.importer:
            return same
        pair: list[Any] = [self.read(self.spec.embedding._replace(name=name)) for name in (self._embedding, self._head)]
        return torch.equal(*pair)


def _names(param: Param, stored: dict[str, _Stored]) -> list[list[str]]:
    """The weight's own name, or else those of each expert's parts."""
    if param.name in stored or not param.expert_parts:
        return [[param.name]]
    owner = param.name.rpartition(".")[0]
    return [[f"{owner}.{expert}.{part}.weight" for part in param.expert_parts] for expert in range(param.shape[0])]
