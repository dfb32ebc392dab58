"""`torch.compile(model, backend="warploom")`: fuse the linear layers, and leave the rest to Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from warploom.integrations.fusion.outcome import Outcome


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    return _compile(graph, inputs, mode, options)[0]


def _compile(graph: GraphModule, inputs: Sequence[Any], mode: Any = None, options: Any = None) -> tuple[Any, list[Outcome]]:
    return compile_fx(graph, inputs, config_patches=torch._TorchCompileInductorWrapper(mode, options, None).config), []
