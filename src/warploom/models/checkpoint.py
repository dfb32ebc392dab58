"""A checkpoint's weights, read one at a time, so that no more than one is ever held in 16 bits."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, find_adapter_config_file
from transformers.utils.hub import cached_file, cached_files

from warploom.formats.quantized import QuantizedWeight
from warploom.gemm.problem import SCALE_BLOCK
from warploom.models import loading
from warploom.models.weights import BLOCK, Weight, widened

_SCALES = "_scale_inv"  # after the weight's own name. Whatever that suggests, the values are multiplied by them.
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def _files(name: str, config: Any) -> list[str]:
    """Refuses where `from_pretrained` would read others."""
    if find_adapter_config_file(name):
        raise ValueError(f"wl.Engine does not implement the PEFT adapter that {name} holds: merge it first")
    if chosen := getattr(config, "transformers_weights", None):
        raise ValueError(f"wl.Engine does not implement transformers_weights {chosen!r} with 8-bit weights")
    if single := cached_file(name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        return [single]
    index = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    if not index:
        raise OSError(f"{name} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")
    try:
        parts = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot load the weights of {name}: its {SAFE_WEIGHTS_INDEX_NAME} is damaged") from error
    return cached_files(name, parts) or []


@contextlib.contextmanager
def _open(name: str, file: str) -> Iterator[Any]:
    """Anew for each tensor, since a mapping that stayed open would come to hold the whole file."""
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise ValueError(f"cannot load the weights of {name}: {Path(file).name}: {error}") from error


def dtype_for(name: str, config: Any, device: torch.device) -> torch.dtype:
    """On the CPU fp32, in which the references compute. On a GPU fp16 only if the model is known to fit its range."""
    if device.type != "cuda":
        return torch.float32
    if config.dtype is not None:
        return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    stored = set()
    for file in _files(name, config):
        with _open(name, file) as tensors:
            stored |= {tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118  (it is no mapping)
    return torch.float16 if "F16" in stored and "BF16" not in stored else torch.bfloat16


def _joined(rows: list[list[Tensor]]) -> Tensor:
    """For each expert, its parts end to end."""
    return torch.cat([part for row in rows for part in row]).unflatten(0, (len(rows), -1))


class Checkpoint:
    """`model` has the configuration and no weights. Every name is checked before any weight is read."""

    def __init__(self, name: str, config: Any, dtype: torch.dtype) -> None:
        self.name, self.dtype = name, dtype
        self.takes_fp8 = loading.is_fp8(config)
        with torch.device("meta"):
            self.model = getattr(transformers, loading.ARCHITECTURES[config.model_type])(config).to(dtype)
        self.model.name_or_path = name
        self.places: dict[str, tuple[str, str]] = {}  # by today's name, a tensor's file and its name there
        for file in _files(name, config):
            with _open(name, file) as tensors:
                for key in tensors.keys():  # noqa: SIM118  (it is no mapping)
                    self.places[".".join(_MIXTRAL.get(word, word) for word in key.split("."))] = file, key
        if not any(key.startswith("model.") for key in self.places):  # saved from the model without its head
            self.places = {key if key == _HEAD else f"model.{key}": place for key, place in self.places.items()}
        if config.tie_word_embeddings and _HEAD in self.places and _EMBEDDING not in self.places:
            self.places[_EMBEDDING] = self.places.pop(_HEAD)
        head = self.model.lm_head
        if _HEAD in self.places:
            head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        elif config.tie_word_embeddings:
            head.weight = self.model.model.embed_tokens.weight
        wanted = {key for path, _ in self.model.named_parameters() for row in self._keys(path) for key in row}
        known = wanted | {key + _SCALES for key in wanted if self.takes_fp8}
        unused = [key for key in self.places.keys() - known if not key.endswith("rotary_emb.inv_freq")]
        loading.check_keys(name, wanted - self.places.keys(), unused)

    def _keys(self, path: str) -> list[list[str]]:
        """The weight's own name, or else those of each expert's parts."""
        owner, _, name = path.rpartition(".")
        if path in self.places or name not in _EXPERTS:
            return [[path]]
        experts = range(len(self.model.get_parameter(path)))
        return [[f"{owner}.{expert}.{part}.weight" for part in _EXPERTS[name]] for expert in experts]

    def _tensor(self, key: str) -> Tensor:
        file, stored = self.places[key]
        with _open(self.name, file) as tensors:
            return tensors.get_tensor(stored)

    def _weight(self, key: str, shape: tuple[int, ...]) -> Weight:
        values, scaled = self._tensor(key), key + _SCALES in self.places
        what = f"cannot load the weights of {self.name}: {self.places[key][1]}"
        if values.shape != shape:
            raise ValueError(f"{what} has shape {list(values.shape)}, but the configuration's is {list(shape)}")
        if not scaled and (values.element_size() == 1 or not values.is_floating_point()):
            raise ValueError(f"{what} is {values.dtype}, and has no {key.rpartition('.')[2]}{_SCALES}")
        try:
            if scaled:
                return QuantizedWeight(values, self._tensor(key + _SCALES), "fp8", block=BLOCK)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{what}: {error}") from error
        return values.to(self.dtype)

    def _experts(self, keys: list[list[str]], shape: torch.Size) -> Weight:
        height = shape[1] // len(keys[0])
        rows = [[self._weight(key, (height, shape[2])) for key in row] for row in keys]
        # The gate's blocks of scales must end where those of the up projection begin.
        aligned = len(keys[0]) == 1 or not height % SCALE_BLOCK
        if aligned and not any(isinstance(part, Tensor) for row in rows for part in row):
            data, scales = (_joined([[tree_leaves(part)[at] for part in row] for row in rows]) for at in range(2))
            return QuantizedWeight(data, scales, "fp8", block=BLOCK)
        return _joined([[widened(part, self.dtype) for part in row] for row in rows])

    def read(self, path: str) -> Weight:
        """Into the host's memory."""
        keys, shape = self._keys(path), self.model.get_parameter(path).shape
        weight = self._weight(path, shape) if keys == [[path]] else self._experts(keys, shape)
        return widened(weight, self.dtype) if path == _EMBEDDING else weight
