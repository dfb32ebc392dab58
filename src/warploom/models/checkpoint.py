"""A name or folder of safetensors, as a source of weights."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any

import torch
import transformers

from warploom.formats.chunks import check_finite
from warploom.formats.format import Shape
from warploom.formats.packed import Weight
from warploom.models.families import architectures, describe
from warploom.models.files import Stored, headers
from warploom.models.importers import Quantized, find_importer
from warploom.models.spec import Param, unsupported
from warploom.models.weights import dequantized, stacked
from warploom.runtime.checks import FLOATS
from warploom.runtime.target import checked_device

_CACHE_SCALE = re.compile(r"\.self_attn\.([qkv]_proj\.)?(q|k|v|kv|prob|output)_(scale|zero_point)$")


class Checkpoint:
    """It fetches no weights until it needs them, and then checks every tensor before it puts one on the device."""

    module = None

    def __init__(
        self,
        name: str,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
    ) -> None:
        """device: where the weights go, by default the current GPU. dtype: in place of the engine's choice."""
        if (Path(name).exists() or name.startswith((".", "/"))) and not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"model is {name!r}, which is not a folder with a config.json")
        if revision is not None and Path(name).exists():
            raise ValueError(f"revision is {revision!r}, but {name} is a folder, and only a Hugging Face name has any")
        self.name, self.revision, self.device, self._dtype = name, revision, device or checked_device(), dtype
        self.config = config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        self.spec, self.importer = describe(config), find_importer(config, name, revision)
        if config.architectures and set(config.architectures).isdisjoint(architectures()):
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
        return torch.float16 if torch.float16 in dtypes and torch.bfloat16 not in dtypes else torch.bfloat16

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        """Every tensor, by the name that the spec gives it."""
        stored = {}
        for key, tensor in headers(self.name, self.config, self.revision).items():
            name = key
            for pattern, replacement in self.spec.renames:
                name = re.sub(pattern, replacement, name)
            if name == key or name not in stored:
                stored[name] = tensor
        modules = [name.removesuffix("weight") for name in (self._embedding, self._head) if self.spec.tied]
        for one, other in permutations(modules, 2):
            absent = not any(name.startswith(other) for name in stored.keys() - {other + "bias"})
            if absent and one + "weight" in stored:
                stored[other + "weight"] = stored[one + "weight"]
        return stored

    def _pieces(self, param: Param) -> list[list[tuple[str, Shape]]]:
        """The names and shapes of what is stored for a weight: itself, or else each expert's parts."""
        owner, parts = param.name.rpartition(".")[0], param.expert_parts
        if not parts or param.name in self._stored or f"{param.name}_blocks" in self._stored:
            return [[(param.name, param.shape)]]
        experts, rows, columns = param.shape
        shape = rows // len(parts), columns
        return [[(f"{owner}.{expert}.{part}.weight", shape) for part in parts] for expert in range(experts)]

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot load the weights of {self.name}: {error}") from error

    @cached_property
    def _quantized(self) -> dict[str, Quantized]:
        """The pieces that are. To find them is to check the whole checkpoint, all but its matrices' values."""
        stored, importer = self._stored, self.importer
        shapes = dict(piece for param in self.spec.params() for row in self._pieces(param) for piece in row)
        # The configuration may know a module by the name in its keys.
        aliases = {name.rpartition(".")[0]: tensor.key.rpartition(".")[0] for name, tensor in stored.items()}
        with self._refusing():
            quantized = {
                name: found
                for name, shape in shapes.items()
                if importer and (found := importer.find(name, stored, shape, aliases.get(name.rpartition(".")[0])))
            }
            plain = shapes.keys() - quantized.keys()
            if missing := plain - stored.keys():
                module = min(missing).removesuffix("weight")
                other = min((name for name in stored.keys() - plain if name.startswith(module)), default=None)
                instead = f", and no quantization_config describes {stored[other].key}" if other else ""
                raise ValueError(f"it lacks {len(missing)} of them, such as {min(missing)}{instead}")
            shapes |= {param.name: param.stored_shape for param in self.spec.params()}
            for name in sorted(plain):
                _check_plain(stored[name], shapes[name])
            if importer and importer.schemes and not quantized:
                raise ValueError(f"its quant_method is {importer.method!r}, but none of them is quantised")
            for found in quantized.values():
                found.check(lambda key: stored[key].read("cpu"))
            for name in sorted(stored.keys() - plain.union(*(each.keys.values() for each in quantized.values()))):
                if name.startswith(("model.layers.", "lm_head.")) and not name.endswith("rotary_emb.inv_freq"):
                    _check_unused(name, stored[name], bool(importer))
        return quantized

    def _matrix(self, name: str, dtype: torch.dtype) -> Weight:
        if not (found := self._quantized.get(name)):
            return self._stored[name].read(self.device, dtype)
        with self._refusing():  # an activation order decides the format, so it is read even for a meta weight
            return found.pack(lambda key: self._stored[key].read("cpu" if key.endswith("g_idx") else self.device))

    def read(self, param: Param) -> Weight:
        """Onto the device."""
        stored = self._stored.get(param.name)
        dtype = torch.float32 if param.fp32 and stored and stored.dtype != self.dtype else self.dtype
        rows = [[self._matrix(name, dtype) for name, _ in row] for row in self._pieces(param)]
        if param.transposed and isinstance(rows[0][0], torch.Tensor):
            return rows[0][0].mT
        weight = rows[0][0] if rows[0][0].shape == param.shape else stacked(param.name, rows, dtype)
        return dequantized(weight, dtype) if param.is_table or param.fp32 or param.dense else weight

    def is_tied(self) -> bool:
        """As in Transformers, a head that is stored beside the embedding is tied only if the two are equal."""
        if not self.spec.tied or self._quantized.keys() & {self._embedding, self._head}:
            return False
        pair: Any = self._stored[self._embedding], self._stored[self._head]
        device = "cpu" if self.device.type == "meta" else self.device
        return pair[0] == pair[1] or torch.equal(*(each.read(device, self.dtype) for each in pair))


def _check_unused(name: str, tensor: Stored, quantized: bool) -> None:
    """Tools leave what an FP8 cache needs, which the engine's is not, and AutoGPTQ gives every layer a bias."""
    if quantized and isinstance(tensor.dtype, torch.dtype) and _CACHE_SCALE.search(name):
        check_finite(tensor.key, tensor.read("cpu"))
    elif not (quantized and tensor.dtype in FLOATS and name.endswith(".bias")) or tensor.read("cpu").any():
        raise ValueError(f"it holds {tensor.key}, which its config.json does not describe")


def _check_plain(tensor: Stored, shape: Shape) -> None:
    if tensor.dtype not in FLOATS:
        raise ValueError(f"{tensor.key} is {tensor.dtype}, but no quantization_config describes it")
    if tensor.shape != shape:
        raise ValueError(f"{tensor.key} has shape {list(tensor.shape)}, but the configuration's is {list(shape)}")
