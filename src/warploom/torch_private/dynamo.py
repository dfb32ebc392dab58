"""Dynamo's settings, cache and errors."""

import contextlib
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo import OptimizedModule, config, eval_frame, maybe_mark_dynamic
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException, TorchRuntimeError

TRACING_ERRORS = TorchDynamoException, FailOnRecompileLimitHit  # raised before any of the function has run


def graph_count(code: CodeType) -> int:
    """How many graphs count against this code's recompile limit."""
    return len(eval_frame._debug_get_cache_entry_list(code))


class _SharedConfig:
    """Before torch 2.12 all threads share Dynamo's config, so the first call changes it and the last puts it back."""

    def __init__(self) -> None:
        self.lock, self.calls, self.changes = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def patch(self, **settings: Any) -> Iterator[None]:
        with self.lock:
            if not self.calls:
                self.changes.enter_context(config.patch(**settings))
            self.calls += 1
        try:
            yield
        finally:
            with self.lock:
                self.calls -= 1
                if not self.calls:
                    self.changes.close()


configured = _SharedConfig().patch if torch.__version__ < "2.12" else config.patch


class _ThreadStance:
    """Stands where Dynamo keeps its stance, and gives one thread another."""

    def __init__(self, own: Any, shared: Any) -> None:
        self.own, self.shared = {threading.get_ident(): own}, shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own.get(threading.get_ident(), self.shared), name)


@contextlib.contextmanager
def thread_stance(stance: str) -> Iterator[None]:
    """`torch.compiler.set_stance` for this thread. PyTorch's own holds for the whole process.

    A stance that another thread sets meanwhile stays, and what that thread later puts back has no effect.
    """
    home: Any = eval_frame
    ours = home._stance = _ThreadStance(home.DynamoStance(stance), home._stance)
    try:
        yield
    finally:
        ours.own.clear()
        if home._stance is ours:
            home._stance = ours.shared
