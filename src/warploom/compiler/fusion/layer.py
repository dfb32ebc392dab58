"""One future call of the linear operator: read from a product in the graph, and written back as one."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import warploom.ops.linear.dispatch  # noqa: F401  (defines the operators)
from warploom.compiler.fusion.nodes import (
    RESHAPES,
    Builder,
    argument,
    aten,
    fixed,
    is_tensor,
    same,
    same_shape,
    value,
)
from warploom.compiler.fusion.norms import FoundNorm
from warploom.gemm.program import Program

LINEAR = torch.ops.warploom.linear.default
_NAMES = [item.name for item in LINEAR._schema.arguments]
Frame = tuple[Any, ...] | None  # the leading sizes under which rows are seen, as a reshape takes them; None for x's own


class Product(NamedTuple):
    """x @ matrix."""

    node: Node
    x: Node
    matrix: Node  # [K, N]

    @property
    def width(self) -> Any:
        return value(self.matrix).shape[1]


def read_product(node: Node) -> Product | None:
    if node.target in (aten.mm.default, aten.addmm.default):
        x, matrix = argument(node, len(node.args) - 2), argument(node, len(node.args) - 1)
    elif node.target is aten.bmm.default:  # what matmul makes of a linear layer whose input it cannot flatten
        x, matrix = argument(node, 0), argument(node, 1)
        while matrix.target in (*RESHAPES, aten.expand.default) and value(matrix).dim() > 2:
            if not same_shape(value(matrix).shape[-2:], value(matrix.args[0]).shape[-2:]):
                break
            matrix = matrix.args[0]
    else:
        return None
    if not all(map(is_tensor, (node, x, matrix))) or value(matrix).dim() != 2:
        return None
    return None if any(same(size, 0) for size in (*value(x).shape, *value(node).shape)) else Product(node, x, matrix)


class Block(NamedTuple):
    """Rows of the weight: all of a product's, or one half."""

    product: Product
    bias: Node | None = None
    half: int | None = None


@dataclass(eq=False)
class Layer:
    root: Node  # a product, or a call that the user made
    end: Node  # the node whose value the call gives
    end_frame: Frame = None
    frame: Frame = None  # the one in which the operands broadcast
    blocks: list[Block] = field(default_factory=list)  # none for the user's call, two for a gate
    activation: str | None = None
    scale: Node | float | None = None
    residual: Node | None = None
    program: Program | None = None
    operands: list[Node] = field(default_factory=list)
    flattened: set[Node] = field(default_factory=set)  # operands with a value for every element, which follow the frame

    @property
    def gated(self) -> bool:
        return len(self.blocks) == 2

    def tail_labels(self) -> list[str]:
        """What happens after the bias."""
        present = {
            str(self.activation): self.activation,
            "gate": self.gated,
            "scale": self.scale is not None,
            "residual": self.residual,
            "epilogue": self.program,
        }
        return [label for label, there in present.items() if there]


def emit(layers: list[Layer], norm: FoundNorm | None) -> dict[Node, Node]:
    """Add one call that serves a layer or several siblings, and return what should replace each one's end."""
    first = layers[0]
    build = Builder(first.end)
    frame = first.frame if len(layers) == 1 else None

    def framed(node: Any) -> Any:
        return build.reshape(node, (-1,) if frame is None else frame) if node in first.flattened else node

    if first.blocks:
        arguments = _arguments(build, layers, norm, frame) | {"residual": framed(first.residual)}
    else:
        arguments = dict(zip(_NAMES, first.root.args, strict=False)) | dict(first.root.kwargs)
    arguments |= {
        "program": first.program and first.program.dumps(),
        "operands": [framed(node) for node in first.operands],
        "out_dtype": value(first.end).dtype,
    }
    # Only a user's call with a quantised or sparse weight has the last few, and it has them all.
    result = build.call(LINEAR, *(arguments[name] for name in _NAMES if name in arguments))
    replacements, start = {}, 0
    for layer in layers:
        part = result
        if len(layers) > 1:
            stop = start + (fixed(layer.blocks[0].product.width) or 0)
            part, start = build.call(aten.slice.Tensor, result, value(result).dim() - 1, start, stop), stop
        if layer.end_frame is not None and not same_shape(value(part).shape, value(layer.end).shape):
            part = build.reshape(part, layer.end_frame)
        replacements[layer.end] = part
    return replacements


def emit_norm(norm: FoundNorm) -> Node:
    build = Builder(norm.end)
    parameters = build.vector(norm.weight), build.vector(norm.bias), norm.eps, norm.offset
    return build.call(torch.ops.warploom.norm.default, norm.x, norm.centre, *parameters)


def _arguments(build: Builder, layers: list[Layer], norm: FoundNorm | None, frame: Frame) -> dict[str, Any]:
    first = layers[0]
    blocks = [block for layer in layers for block in layer.blocks]
    if [block.half for block in blocks] == [0, 1]:
        blocks = [blocks[0]._replace(half=None)]
    # A matrix, as for Inductor's own products: reshaping fixes a row-major layout where it would be free to choose.
    x = blocks[0].product.x if norm is None else build.reshape(norm.x, (-1,))
    weights, biases = zip(*(_block(build, block) for block in blocks), strict=True)
    return {
        "x": x if frame is None else build.reshape(x, frame),
        "weights": list(weights),
        "biases": list(biases) if any(biases) else [],
        "norm_centre": norm and norm.centre,
        "norm_weight": norm and build.vector(norm.weight),
        "norm_bias": norm and build.vector(norm.bias),
        "eps": norm.eps if norm else 0.0,
        "offset": norm.offset if norm else 0.0,
        "activation": first.activation,
        "gated": first.gated,
        "scale": build.vector(first.scale) if isinstance(first.scale, Node) else None,
        "factor": None if isinstance(first.scale, Node) else first.scale,
        "constant_weight": False,  # a graph's input may have been written by the kernel just before it
    }


def _block(build: Builder, block: Block) -> tuple[Node, Node | None]:
    """The weight and bias, as views."""
    matrix = block.product.matrix
    transposed = matrix.target is aten.permute.default and list(argument(matrix, 1)) == [1, 0]
    weight = argument(matrix, 0) if transposed else build.call(aten.permute.default, matrix, [1, 0])
    bias = build.vector(block.bias)
    if block.half is None:
        return weight, bias
    rows = (fixed(block.product.width) or 0) // 2
    span = 0, block.half * rows, (block.half + 1) * rows
    return build.call(aten.slice.Tensor, weight, *span), bias and build.call(aten.slice.Tensor, bias, *span)
