"""What a model's code asks about its inputs' sizes while it is traced. The trace holds only for the same answers.

torch.export's guards do not tell. It takes every free size to be at least 2, and records no question that it can answer
from that, or from one that PyTorch has asked before about strides.
"""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import uninteresting_files
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from warploom.torch_private.pytree import tree_leaves

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CUTS = ("split", "slice_forward", "_compute_slice_index")  # PyTorch's functions that count pieces or clamp a slice
_SQUEEZES = torch.squeeze, Tensor.squeeze, Tensor.squeeze_
_TELL_RANK = Tensor.dim, Tensor.size, Tensor.stride, Tensor.shape.__get__, Tensor.ndim.__get__  # type: ignore[attr-defined]


def _free(sizes: Any) -> list[Any]:
    return [size for size in sizes if isinstance(size, SymInt)]


class Questions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._asked: set[Any] = set()  # SymPy expressions
        self._squeezed: set[Any] = set()  # whether a size is 1, which from then on shows in a tensor's rank

    @contextlib.contextmanager
    def about(self, tensors: list[Tensor]) -> Iterator[None]:
        """Listen, on the one ShapeEnv of this trace."""

        def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
            frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
            asker = next(code for code in frames if code.co_filename not in uninteresting_files())
            if not asker.co_filename.startswith(_TORCH) or asker.co_name in _CUTS:
                self._asked.add(node.expr)
            return type(node.shape_env).evaluate_sym_node(node.shape_env, node, *args, **kwargs)

        with contextlib.ExitStack() as stack:
            for env in {size.node.shape_env for tensor in tensors for size in _free(tensor.shape)}:
                env.evaluate_sym_node = evaluate
                stack.callback(delattr, env, "evaluate_sym_node")
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SQUEEZES:
            x, *axes = tree_leaves((args, kwargs or {}))
            sizes = [x.shape[axis] for axis in axes if x.dim()] or x.shape
            self._squeezed.update((size == 1).node.expr for size in _free(sizes))
        elif func in _TELL_RANK:
            self._asked |= self._squeezed
        return func(*args, **kwargs or {})

    def depend_on(self, size: SymInt, least: int, most: int) -> bool:
        """Whether an answer could change with this size, if all lie from `least` to `most`."""
        env = size.node.shape_env  # which may since have put one symbol in place of another that equals it
        return any(
            not bound_sympy(asked, dict.fromkeys(asked.free_symbols, ValueRanges(least, most))).is_singleton()
            for asked in self._asked
            if any(env.replace(symbol).free_symbols & size.node.expr.free_symbols for symbol in asked.free_symbols)
        )
