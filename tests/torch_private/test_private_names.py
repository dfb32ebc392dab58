"""PyTorch's private names, and patches of PyTorch, stay in torch_private/."""

import ast
from pathlib import Path

import pytest
import torch

import warploom

PACKAGE = Path(warploom.__file__).parent
# The objects whose private attributes are sought by name, since the source does not tell a variable's type.
OBJECTS = torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.nn.LSTM(1, 1), torch.ops.aten.add.Tensor
OBJECTS += (torch.distributed.ProcessGroup,)
NAMESAKES = {"_name", "_id"}  # that other objects have too


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


ATTRIBUTES = {name for each in OBJECTS for name in dir(each) if is_private(name)} - NAMESAKES


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return ast.unparse(node)


def trespasses(source):
    """A subclass may use what it inherits through `self` and `super()`."""
    nodes, from_torch = list(ast.walk(ast.parse(source))), {"aten"}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                if any(map(is_private, path)):
                    yield node
    for node in nodes:
        match node:
            case ast.Attribute(attr=name, ctx=context) if root_of(node) in from_torch:
                if is_private(name) or (isinstance(context, ast.Store) and ".backends." not in ast.unparse(node)):
                    yield node
            case ast.Attribute(attr=name, value=owner) if name in ATTRIBUTES:
                if ast.unparse(owner) not in ("self", "super()"):
                    yield node
            case ast.Constant(value=str(text)) if text in ATTRIBUTES or text.startswith("torch._"):
                yield node
            case ast.Call(func=ast.Name("setattr" | "temporarily"), args=[owner, *_]) if root_of(owner) in from_torch:
                if ".backends." not in ast.unparse(owner):
                    yield node


def test_the_other_packages_use_only_what_is_public():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "torch_private"]
    found = {f"{path}:{node.lineno}" for path in paths for node in trespasses(path.read_text())}
    assert not found, "\n".join(["move these to torch_private/:", *sorted(found)])


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.utils._pytree import tree_map",
        "torch.cuda._sleep(1)",
        "dist._coalescing_manager()",
        "weight._version",
        "self.model._forward_hooks",
        "getattr(model, '_modules')",
        "dist.P2POp.__init__ = init",
        "setattr(torch.Tensor, name, value)",
    ],
)
def test_each_way_in_is_noticed(line):
    imports = "import torch, torch.distributed as dist\n"
    assert list(trespasses(imports + line)) and not list(trespasses(imports))
