"""Quantising and calling a model whose weights were never written.

They may hold anything, NaN included, and take no room until they are written. So nothing here reads or writes one.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import warploom as wl
from warploom.formats.api import unwrap
from warploom.formats.packed import PackedWeight
from warploom.models.weights import meta_twin
from warploom.patching import quantized
from warploom.torch_private.dispatcher import TorchDispatchMode
from warploom.torch_private.pytree import tree_map_only


def plan_only(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of warploom's operators only plans its call, and returns zeros. Any other runs."""
    if getattr(operator, "namespace", None) != "warploom":
        return operator(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, meta_twin, (args, kwargs))
    return tree_map_only(Tensor, partial(torch.zeros_like, device="cpu"), operator(*args, **kwargs))


class _PlanOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return plan_only(func, *args, **(kwargs or {}))


def _unwritten(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _blank(weight: Tensor, scheme: str) -> PackedWeight:
    """Laid out as `wl.quantize` would."""
    return tree_map_only(Tensor, _unwritten, unwrap(wl.quantize(meta_twin(weight), scheme)))


def optimize(model: nn.Module, scheme: str | None) -> None:
    """The layers that are quantised are those that `wl.optimize` would choose in the loaded model."""
    wl.optimize(model)
    if scheme:
        for module in quantized.choose(model)[0].values():
            quantized.convert(module, scheme, _blank)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Models run eagerly in this block, and warploom's operators only plan."""
    with torch.compiler.set_stance("force_eager"), _PlanOnly():
        yield
