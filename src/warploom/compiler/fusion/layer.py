"""One future call of the linear operator: read from a GEMM in the graph, and written back as one."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.fx import Node

from warploom.compiler.fusion import nodes
from warploom.compiler.fusion.nodes import RESHAPES, Builder, argument, aten, fixed, is_tensor, same, same_shape, value
from warploom.compiler.fusion.norms import FoundNorm
from warploom.formats.format import ROWS
from warploom.formats.packed import PackedWeight
from warploom.ops.linear.api import LinearCall
from warploom.ops.norm.api import Norm, NormCall

LINEAR = LinearCall.overload
Frame = tuple[Any, ...] | None  # the leading sizes under which rows are seen, as a reshape takes them; None for x's own


class Gemm(NamedTuple):
    """x @ weight, for a dense weight [K, N]. A packed one is [N, K], and has nodes for its parts and sizes."""

    node: Node
    x: Node
    weight: Node | PackedWeight
    bias: Node | None = None  # of a packed weight's call
    fast_accumulation: bool = False

    @property
    def width(self) -> Any:
        return value(self.node).shape[-1]

    @property
    def parts(self) -> Any:
        """The nodes that hold the weight."""
        return self.weight.parts if isinstance(self.weight, PackedWeight) else (self.weight,)

    @property
    def family(self) -> Any:
        """What GEMMs must share to become one call."""
        weight = self.weight
        storage = None if isinstance(weight, Node) else (weight.format, *(value(part).dtype for part in self.parts))
        return nodes.origin(self.x), storage, self.fast_accumulation

    @property
    def has_halves(self) -> bool:
        """Whether each half of its rows is a view."""
        weight = self.weight
        return isinstance(weight, Node) or weight.format.can_narrow(ROWS, (fixed(self.width) or 0) // 2)


def packed_weights(node: Node) -> tuple[Any, ...]:
    """Those of a call of the linear operator, which has none if its weights are dense."""
    weights = LinearCall.from_node(node).weights if node.target is LINEAR else ()
    return tuple(weight for weight in weights if isinstance(weight, PackedWeight))


def _read_packed(node: Node, weight: PackedWeight) -> Gemm | None:
    """A call that does no more than F.linear, as a quantised layer's is."""
    call = LinearCall.from_node(node)
    x, (bias,) = call.x, call.biases or [None]
    fusions = call.norm, call.scale, call.factor, call.residual, call.activation, call.program
    if call.gated or call.constant_weight or any(each is not None for each in fusions):
        return None
    if value(x).dim() != 2 or any(value(each).dtype is not value(x).dtype for each in (node, bias) if each):
        return None
    return Gemm(node, x, weight, bias, call.fast_accumulation)


def _read_dense(node: Node) -> Gemm | None:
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
    return Gemm(node, x, matrix) if all(map(is_tensor, (node, x, matrix))) and value(matrix).dim() == 2 else None


def read_gemm(node: Node) -> Gemm | None:
    packed = packed_weights(node)
    gemm = _read_packed(node, packed[0]) if len(packed) == 1 else _read_dense(node)
    empty = gemm and any(same(size, 0) for size in (*value(gemm.x).shape, *value(node).shape))
    return None if empty else gemm


class Block(NamedTuple):
    """Rows of the weight: all of a GEMM's, or one half."""

    gemm: Gemm
    bias: Node | None = None
    half: int | None = None


@dataclass(eq=False)
class Layer:
    call: LinearCall  # the user's own, or only the epilogue of the blocks. It has nodes in place of tensors
    end: Node  # the node whose value the call gives
    end_frame: Frame = None
    frame: Frame = None  # the one in which the operands broadcast
    blocks: list[Block] = field(default_factory=list)  # none for the user's call, two for a gate
    flattened: set[Node] = field(default_factory=set)  # operands with a value for every element, which follow the frame

    def epilogue_labels(self) -> list[str]:
        """What happens after the bias."""
        call = self.call
        present = {
            str(call.activation): call.activation,
            "gate": call.gated,
            "scale": call.scale or call.factor is not None,
            "residual": call.residual,
            "epilogue": call.program,
        }
        return [label for label, there in present.items() if there]


def emit(layers: list[Layer], norm: FoundNorm | None) -> dict[Node, Node]:
    """Add one call that serves a layer or several siblings, and return what should replace each one's end."""
    first = layers[0]
    build = Builder(first.end)
    frame = first.frame if len(layers) == 1 else None

    def framed(node: Any) -> Any:
        return build.reshape(node, (-1,) if frame is None else frame) if node in first.flattened else node

    call = _with_gemms(build, layers, norm, frame) if first.blocks else first.call
    call.residual, call.operands = framed(call.residual), tuple(map(framed, call.operands))
    call.out_dtype = value(first.end).dtype
    result = build.call(LINEAR, *call.flatten())
    replacements, start = {}, 0
    for layer in layers:
        part = result
        if len(layers) > 1:
            stop = start + (fixed(layer.blocks[0].gemm.width) or 0)
            part, start = build.call(aten.slice.Tensor, result, value(result).dim() - 1, start, stop), stop
        if layer.end_frame is not None and not same_shape(value(part).shape, value(layer.end).shape):
            part = build.reshape(part, layer.end_frame)
        replacements[layer.end] = part
    return replacements


def emit_norm(norm: FoundNorm) -> Node:
    build = Builder(norm.end)
    return build.call(NormCall.overload, *NormCall(norm.x, _norm(build, norm)).flatten())  # type: ignore[arg-type]


def _norm(build: Builder, norm: FoundNorm) -> Norm:
    return Norm(norm.centre, build.vector(norm.weight), build.vector(norm.bias), norm.eps, norm.offset)


def _with_gemms(build: Builder, layers: list[Layer], norm: FoundNorm | None, frame: Frame) -> LinearCall:
    """The call has no constant_weight: a graph's input may have been written by the kernel just before it."""
    call, blocks = layers[0].call, [block for layer in layers for block in layer.blocks]
    if [block.half for block in blocks] == [0, 1]:
        blocks = [blocks[0]._replace(half=None)]
    # A matrix, as for Inductor's own GEMMs: reshaping fixes a row-major layout where it would be free to choose.
    x: Any = blocks[0].gemm.x if norm is None else build.reshape(norm.x, (-1,))
    weights, biases = zip(*(_block(build, block) for block in blocks), strict=True)
    return replace(
        call,
        x=x if frame is None else build.reshape(x, frame),
        weights=weights,
        biases=biases if any(biases) else (),
        norm=_norm(build, norm) if norm else None,
        scale=build.vector(call.scale),
        fast_accumulation=blocks[0].gemm.fast_accumulation,
    )


class _Sliced(NamedTuple):
    """A node that a weight format can narrow."""

    build: Builder
    node: Node

    def narrow(self, axis: int, start: int, length: int) -> "_Sliced":
        axis %= value(self.node).dim()
        return self._replace(node=self.build.call(aten.slice.Tensor, self.node, axis, start, start + length))


def _block(build: Builder, block: Block) -> tuple[Any, Node | None]:
    """The weight [N, K] and the bias, as views."""
    weight, bias = block.gemm.weight, build.vector(block.bias)
    if isinstance(weight, Node):
        transposed = weight.target is aten.permute.default and list(argument(weight, 1)) == [1, 0]
        weight = argument(weight, 0) if transposed else build.call(aten.permute.default, weight, [1, 0])
    if block.half is None:
        return weight, bias
    rows = (fixed(block.gemm.width) or 0) // 2
    span = block.half * rows, rows
    bias = bias and _Sliced(build, bias).narrow(0, *span).node
    if isinstance(weight, Node):
        return _Sliced(build, weight).narrow(0, *span).node, bias
    views = weight.format.narrow([_Sliced(build, part) for part in block.gemm.parts], ROWS, *span)
    parts: Any = tuple(view.node for view in views)
    return PackedWeight(weight.format, parts, (rows, weight.shape[1])), bias
