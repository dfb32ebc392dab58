"""`torch.compiler.set_stance` for one thread. PyTorch's own holds for the whole process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Split:
    """Stands where Dynamo keeps its stance, and gives one thread another."""

    def __init__(self, own: Any, shared: Any) -> None:
        self.own, self.shared = {threading.get_ident(): own}, shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own.get(threading.get_ident(), self.shared), name)


@contextlib.contextmanager
def own_stance(stance: str) -> Iterator[None]:
    """A stance that another thread sets meanwhile stays, and what that thread later puts back has no effect."""
    from torch._dynamo import eval_frame

    dynamo: Any = eval_frame
    split = dynamo._stance = _Split(dynamo.DynamoStance(stance), dynamo._stance)
    try:
        yield
    finally:
        split.own.clear()
        if dynamo._stance is split:
            dynamo._stance = split.shared
