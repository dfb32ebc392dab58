"""Cuts a traced graph into our layers and the rest, and finds the tensors that pass between the layers."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from warploom.calibration.layers import MaxPool, finite_images, nan_unless
from warploom.calibration.outline import outline
from warploom.calibration.patterns import Finder, Layer, shape_of
from warploom.compiler.fusion.nodes import argument, aten, name_of, value

HOME = "calibrated"  # the module that holds ours


@dataclasses.dataclass(eq=False)
class Activation:
    """A tensor that a layer writes or that enters from the rest of the model. Max pooling leaves it the same one."""

    channels: int
    pooled: int = 0  # values that pooling reads and writes


class Use(NamedTuple):
    layer: Layer
    x: Activation
    residual: Activation | None
    out: Activation
    sizes: tuple[int, int]  # values in x and in the result


@dataclasses.dataclass(eq=False)
class Stream:
    """Activations that residuals join. They are all 8-bit or all 16-bit, and their channels' steps are in proportion,
    since the operator has one number to scale a residual by, and is slow on a residual of another width."""

    members: list[Activation]
    readers: list[Use]
    writers: list[Use]


class Network:
    """Until `quantize` fills them in, the layers, entries and exits in its graph are empty modules."""

    def __init__(self, module: GraphModule, like: Tensor) -> None:
        self.module, self.graph = module, module.graph
        self.convolutions = Finder(module).convolutions()
        self.uses: dict[Node, Use] = {}
        self.entries: dict[Node, Activation] = {}
        self.exits: dict[Node, Activation] = {}
        self._stored: dict[Node, tuple[Node, Activation]] = {}  # by the node that has the same values as floats
        module.add_module(HOME, nn.ModuleDict())
        ends = {layer.end: layer for layer in self.convolutions.values() if isinstance(layer, Layer)}
        for node in list(self.graph.nodes):
            if node in ends:
                self._replace_layer(ends[node])
            elif node.target is aten.max_pool2d.default and node.args[0] in self.exits and not node.kwargs:
                self._replace_pool(node)
            elif name_of(node) == "sym_size" and node.args[0] in self.exits:
                node.update_arg(0, self._stored[argument(node, 0)][0])
        self.graph.eliminate_dead_code()
        self.exits = {node: activation for node, activation in self.exits.items() if node.users}
        self.steps = outline(module, {node: use.layer for node, use in self.uses.items()})
        self._carry_nan()
        self._follow(like)
        for node in self.graph.nodes:
            node.meta = {}
        self.module = GraphModule(module, self.graph)  # which leaves behind the weights that nothing reads now

    def _call(self, before: Node, kind: str, module: nn.Module, *args: object) -> Node:
        home = self.module.get_submodule(HOME)
        name = f"{kind}{sum(name.startswith(kind) for name, _ in home.named_children())}"
        home.add_module(name, module)
        with self.graph.inserting_before(before):
            node = self.graph.call_module(f"{HOME}.{name}", args)  # type: ignore[arg-type]
        node.meta["nn_module_stack"] = before.meta.get("nn_module_stack", {})
        return node

    def _read(self, node: Node, before: Node) -> tuple[Node, Activation]:
        if node not in self._stored:
            entry = self._call(before, "entry", nn.Module(), node)
            self.entries[entry] = Activation(shape_of(node)[1])
            self._stored[node] = entry, self.entries[entry]
        return self._stored[node]

    def _replace(self, old: Node, stored: Node, activation: Activation) -> None:
        leaving = self._call(old, "exit", nn.Module(), stored, value(old).dtype)
        leaving.meta["val"] = value(old)
        old.replace_all_uses_with(leaving)
        self.exits[leaving], self._stored[leaving] = activation, (stored, activation)

    def _replace_layer(self, layer: Layer) -> None:
        source, end = argument(layer.root, 0), layer.end
        x, reads = self._read(source, end)
        residual, adds = self._read(argument(layer.sum, layer.side), end) if layer.sum else (None, None)
        node = self._call(end, "convolution", nn.Module(), x, residual)
        out = Activation(len(layer.weight))
        self.uses[node] = Use(layer, reads, adds, out, (math.prod(shape_of(source)), math.prod(shape_of(end))))
        self._replace(end, node, out)

    def _replace_pool(self, node: Node) -> None:
        stored, activation = self._stored[argument(node, 0)]
        activation.pooled += math.prod(shape_of(argument(node, 0))) + math.prod(shape_of(node))
        self._replace(node, self._call(node, "pool", MaxPool(), stored, *node.args[1:]), activation)

    def _carry_nan(self) -> None:
        """An integer holds no NaN or infinity, so an image that enters the layers with one leaves them all NaN."""
        checks: dict[Node, list[Node]] = {}  # of the entries that lead to each stored tensor
        for node in list(self.graph.nodes):
            with self.graph.inserting_after(node):
                if node in self.entries:
                    checks[node] = [self.graph.call_function(finite_images, node.args)]
                elif node in self.exits:
                    spoilt = self.graph.call_function(nan_unless, (node, *checks[argument(node, 0)]))
                    node.replace_all_uses_with(spoilt, lambda user: user.target is not nan_unless)
                elif node.op == "call_module":
                    checks[node] = list(dict.fromkeys(c for each in node.all_input_nodes for c in checks.get(each, ())))

    def _follow(self, like: Tensor) -> None:
        """The trace names the model's dtype and device. Take both from a new first argument, to measure in fp32 and
        to move. An explicit cast to the model's dtype follows too, so casting the copy takes a new trace."""
        nodes = list(self.graph.nodes)
        with self.graph.inserting_before(nodes[0]):
            example = self.graph.placeholder("like")
        with self.graph.inserting_before(next(node for node in nodes if node.op != "placeholder")):
            live = {
                getattr(like, key): self.graph.call_function(getattr, (example, key)) for key in ("dtype", "device")
            }

        def followed(item: object) -> object:
            return live.get(item, item) if isinstance(item, torch.dtype | torch.device) else item

        for node in nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), followed)  # type: ignore[arg-type]

    def activations(self) -> list[Activation]:
        return [*self.entries.values(), *(use.out for use in self.uses.values())]

    def streams(self) -> Iterator[Stream]:
        first = {activation: activation for activation in self.activations()}
        for use in self.uses.values():
            first[use.out] = first[use.residual or use.out]
        for source in dict.fromkeys(first.values()):
            yield Stream(
                [activation for activation in first if first[activation] is source],
                [use for use in self.uses.values() if first[use.x] is source],
                [use for use in self.uses.values() if first[use.out] is source],
            )
