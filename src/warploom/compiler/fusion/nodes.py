"""Questions about the nodes of an ATen graph, and a way to add some. Nothing here puts a guard on a dynamic size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from warploom.torch_private.aten import UNSAFE_VIEW
from warploom.torch_private.dispatcher import OpOverload, aten_name, parameters

T = TypeVar("T")
aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, UNSAFE_VIEW)
COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.expand.default)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_READ_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter", "resize", "resize_as", "view_as_complex")


def reachable(start: T, neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """Nearest first, beginning with `start`."""
    found = [start]
    for item in found:
        found.extend(other for other in neighbours(item) if other not in found)
    return found


def value(node: Any) -> Any:
    """The fake tensor or symbol that a node stands for."""
    return node.meta.get("val") if isinstance(node, Node) else None


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), Tensor)


def name_of(node: Any) -> str | None:
    """The name of an ATen operator, without its overload."""
    return aten_name(node.target) if isinstance(node, Node) else None


def argument(node: Node, index: int, name: str = "", default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def named_arguments(node: Any, operator: OpOverload | None = None) -> dict[str, Any]:
    """All that the node's operator takes, with their defaults. As in Python, `self` is called `input`."""
    declared = enumerate(parameters(operator or node.target))
    given = {each.name: argument(node, index, each.name, each.default_value) for index, each in declared}
    return {"input" if name == "self" else name: item for name, item in given.items()}


def pairs(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The arguments of a commutative operation, both ways round."""
    if name_of(node) != name or node.kwargs.get("alpha", 1) != 1 or len(node.args) != 2:
        return []
    return [node.args, node.args[::-1]]


def is_number(item: Any) -> bool:
    return type(item) in (int, float)


def hint(size: Any, unknown: int = 0) -> int:
    """A size or stride as it was when traced, or `unknown` if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or unknown)


def same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def fixed(size: Any) -> int | None:
    """A size as a plain number, unless it is dynamic."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def is_contiguous(tensor: Tensor) -> bool:
    width = tensor.size(-1)
    return (same(width, 1) or same(tensor.stride(-1), 1)) and has_one_row_stride(tensor, width)


def has_one_row_stride(tensor: Tensor, stride: Any = None) -> bool:
    """Whether a view could make a matrix of the tensor."""
    for size, actual in zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True):
        if not same(size, 1):
            if stride is not None and not same(actual, stride):
                return False
            stride = actual * size
    return True


def is_vector(node: Any, width: Any) -> bool:
    """Whether a node holds one value for each of `width` columns."""
    shape = list(value(node).shape) if is_tensor(node) else []
    return bool(shape) and same(shape[-1], width) and all(same(size, 1) for size in shape[:-1])


def keeps_rows(node: Node) -> bool:
    """Whether a node holds the same rows as its argument, in the same order."""
    if node.target not in (*RESHAPES, *COPIES):
        return False
    before, after = value(node.args[0]).shape, value(node).shape
    if node.target in COPIES:
        return same_shape(before, after)
    return bool(before and after) and same(before[-1], after[-1])


def origin(node: Node) -> Node:
    """The earliest node with the same rows."""
    while keeps_rows(node):
        node = argument(node, 0)
    return node


def readers(node: Node) -> Iterator[Node]:
    """The nodes that do something with these rows."""
    for user in node.users:
        yield from readers(user) if keeps_rows(user) else (user,)


def before_upcast(node: Any) -> Any:
    """A node as it was before any exact cast to fp32."""
    while isinstance(node, Node) and node.target is CAST and value(node).dtype is torch.float32:
        if value(node.args[0]).dtype not in FLOATS:
            break
        node = node.args[0]
    return node


def stored_in(node: Node | None) -> Node | None:
    """The graph's input or constant of which a node is a view or a cast."""
    while node is not None and node.op == "call_function":
        tensors = [item for item in node.all_input_nodes if not isinstance(value(item), torch.SymInt)]
        node = tensors[0] if len(tensors) == 1 and (node.target is CAST or is_alias(node)) else None
    return node


def is_alias(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.is_view or node.target in RESHAPES
    return getattr(node.target, "__name__", "") == "getitem" and is_alias(argument(node, 0))


def reads_storage(node: Node) -> bool:
    """Whether a node's meaning depends on how its argument lies in memory."""
    return name_of(node) in _READ_STORAGE or node.target is aten.view.dtype


def input_index(node: Node | None) -> int | None:
    """Which of Dynamo's inputs a weight comes from. AOTAutograd may have reordered them, or unwrapped subclasses."""
    stored = stored_in(node)
    description = None if stored is None else stored.meta.get("desc")
    while hasattr(description, "base"):
        description = description.base  # type: ignore[union-attr]
    return getattr(description, "idx", None) if type(description).__name__ == "PlainAOTInput" else None


class Builder:
    """Adds nodes, with their fake values, in front of one that they will replace."""

    def __init__(self, before: Node) -> None:
        self.before = before

    def call(self, target: Any, *args: Any, **constants: Any) -> Node:
        with self.before.graph.inserting_before(self.before):
            node = self.before.graph.call_function(target, args, constants)
        kept = ("stack_trace", "nn_module_stack", "custom")
        node.meta = {key: self.before.meta[key] for key in kept if key in self.before.meta}
        node.meta["val"] = target(*map_arg(args, value), **constants)
        return node

    def reshape(self, node: Node, leading: Sequence[Any]) -> Any:
        """The same rows under other leading sizes."""
        width = fixed(value(node).shape[-1])
        columns = self.call(aten.sym_size.int, node, value(node).dim() - 1) if width is None else width
        return self.call(aten.reshape.default, node, [*leading, columns])

    def vector(self, node: Any) -> Any:
        return node if node is None or value(node).dim() == 1 else self.call(aten.reshape.default, node, [-1])
