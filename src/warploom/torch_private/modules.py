"""The live dictionaries in which an nn.Module keeps its parts and hooks, for code that must notice a change cheaply."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

Table = dict[Any, Any]
_HOOKS = "_forward_pre_hooks", "_forward_hooks"

children: Callable[[nn.Module], Table] = attrgetter("_modules")
parameters: Callable[[nn.Module], Table] = attrgetter("_parameters")
buffers: Callable[[nn.Module], Table] = attrgetter("_buffers")
hook_tables: Callable[[nn.Module], tuple[Table, Table]] = attrgetter(*_HOOKS)
tables: Callable[[nn.Module], tuple[Table, ...]] = attrgetter("_modules", "_parameters", "_buffers", *_HOOKS)
GLOBAL_HOOK_TABLES: tuple[Table, Table] = _module._global_forward_pre_hooks, _module._global_forward_hooks

lstm_weight_names: Callable[[nn.LSTM], list[str]] = attrgetter("_flat_weights_names")
# The methods through which a call of nn.LSTM comes by its arguments, weights and results.
LSTM_METHODS = "forward", "__call__", "_call_impl", "permute_hidden", "_update_flat_weights", "_init_flat_weights"


def hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before and after its forward. Dynamo can trace this, unlike the getters above."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def uncompiled(module: nn.Module) -> nn.Module:
    """From under torch.compile's wrapper, if it is one."""
    return getattr(module, "_orig_mod", module)
