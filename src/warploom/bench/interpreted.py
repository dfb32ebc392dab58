"""warploom's backend without Inductor's code generation, which on a CPU needs a C++ compiler and minutes."""

from contextlib import AbstractContextManager
from typing import Any

from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch.fx import GraphModule, Interpreter

from warploom.attributes import temporarily


def interpreted(interpreter: type[Interpreter] = Interpreter) -> AbstractContextManager[None]:
    """Graphs that the backend compiles in this block are fused as they would be on a GPU, then run node by node."""

    def finish(graph: GraphModule, inputs: Any, **options: Any) -> Any:
        return make_boxed_func(lambda *arguments: interpreter(graph).run(*arguments))

    return temporarily(compile_fx, "compile_fx_inner", finish)
