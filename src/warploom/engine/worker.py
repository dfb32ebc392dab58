"""A core's own process, which is one rank. It has no callers: rank 0 hears from the server, and tells the others.

Rank 0 sends the server a `Ready`, then an `Outputs` and a `Load` for each step, and at any time an exception, which is
its last message. It receives inboxes.
"""

import contextlib
import gc
import json
import os
import pickle
import sys
import threading
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist

from warploom.engine.api import Engine
from warploom.engine.core import EngineCore
from warploom.engine.links import ProcessLink
from warploom.engine.messages import Message, Ready
from warploom.engine.metrics import Load
from warploom.engine.processes import count_ranks, hung_up, ignore_stop_signals, parent, send
from warploom.engine.tp_group import COLLECTIVE_SECONDS, LOADING_SECONDS, TPGroup
from warploom.models.live import ModelWatch

_IDLE_SECONDS = 1.0  # between the empty steps by which an idle core shows that it is alive
_HEARTBEAT_SECONDS = 0.1
_REPORT_SECONDS = 10.0  # for the server to report a failure, before a follower's exit makes torchrun stop it


def _portable(error: BaseException) -> Exception:
    """The whole message, in the nearest class that survives pickling. The traceback becomes a note."""
    for kind in (kind for kind in type(error).__mro__ if issubclass(kind, Exception)):
        with contextlib.suppress(Exception):
            if str(copy := pickle.loads(pickle.dumps(kind(str(error))))) == str(error):
                break
    else:
        copy = RuntimeError(repr(error))
    copy.add_note("In the core's process:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy


def _take_gpu() -> None:
    if (gpus := torch.cuda.device_count()) < (needed := int(os.environ["LOCAL_WORLD_SIZE"])):
        raise ValueError(f"tensor_parallel puts {needed} ranks on this machine, each with a GPU, but it has {gpus}")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class _Parts(Engine):
    """What an engine's constructor makes, with no thread to drive it."""

    def _drive(self, core: EngineCore, name: str, watch: ModelWatch | None, tp: TPGroup | None) -> None:
        self.ready = Ready(name, {key: value for key, value in vars(self).items() if key != "_model"})
        self.core, self.tp = core, tp


class Worker:
    """The main thread steps. Only the watchdog ends the process, since a step may be waiting for a rank that died."""

    def __init__(self, ranks: int, server: Connection | None) -> None:
        """server: None for a follower under torchrun."""
        self.ranks, self.server, self.leads = ranks, server, ranks == 1 or os.environ["RANK"] == "0"
        self.sending = threading.Lock()
        self.heartbeat: ProcessLink | None = None  # the watchdog's own
        self.error: Exception | None = None

    def run(self, model: str, options: dict[str, Any]) -> NoReturn:
        (watchdog := threading.Thread(target=self._watch, name="warploom watchdog", daemon=True)).start()
        try:
            group = self._join() if self.ranks > 1 else None
            ignore_stop_signals()  # until the heartbeat, only a signal from the launcher could end the others
            if group and torch.cuda.is_available():
                _take_gpu()
            parts = _Parts(model, group=group, **options)
            gc.freeze()  # or a full collection would walk all of PyTorch and Transformers between two steps
            self._tell(parts.ready)
            parts._inputs.grammars.prepare()  # while the server does likewise
            self._step(parts.core, parts.tp)
        except BaseException as error:
            self.error = _portable(error)
        watchdog.join()
        os._exit(1)

    def _join(self) -> dist.ProcessGroup:
        """It makes no CUDA context, so whatever goes wrong with a GPU reaches rank 0 by the heartbeat."""
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=LOADING_SECONDS))
        group = cast(dist.ProcessGroup, dist.group.WORLD)
        self.heartbeat = ProcessLink(group, COLLECTIVE_SECONDS)
        return group

    def _tell(self, message: Any) -> None:
        if self.server and self.leads:
            with self.sending:
                send(self.server, message)

    def _inbox(self, seconds: float) -> list[Message]:
        inbox: list[Message] = []
        while self.server and self.leads and self.server.poll(0 if inbox else seconds):
            inbox += self.server.recv()
        return inbox

    @torch.inference_mode()
    def _step(self, core: EngineCore, tp: TPGroup | None) -> NoReturn:
        core.runner.queue.adopt_thread()
        tokens = 0  # a hash of the last step's
        while True:
            core.wait()
            inbox = self._inbox(0 if core.busy else _IDLE_SECONDS)
            if tp:
                tp.check()  # or the step that has just finished may have sampled nonsense
                (inbox, *_), everyones = zip(*tp.link.exchange((inbox, tokens)), strict=True)
                if len(set(everyones)) > 1:
                    raise RuntimeError("the ranks disagree on their requests' tokens")
            outputs = core.step(inbox)
            tokens = hash(tuple(outputs.tokens))
            self._tell((outputs, Load.of(core.scheduler)))

    def _closed(self) -> bool:
        """Waits a heartbeat for the server to go."""
        if self.server:
            return hung_up(self.server, _HEARTBEAT_SECONDS)
        time.sleep(_HEARTBEAT_SECONDS)
        return False

    def _await_end(self) -> Exception | None:
        """Every rank gets the same answer at once: the error of the first that has one, or None if the server went."""
        while True:
            news = self._closed(), self.error
            closed, errors = zip(*(self.heartbeat.exchange(news) if self.heartbeat else [news]), strict=True)
            if any(closed) or any(errors):
                return None if any(closed) else next(filter(None, errors))

    def _watch(self) -> NoReturn:
        try:
            error = self._await_end()
        except Exception as lost:
            error = ChildProcessError(str(lost))
        if not error:
            os._exit(0)
        with contextlib.suppress(OSError):
            self._tell(error)
        if not (self.leads or self.heartbeat):  # rank 0 cannot have heard
            print(f"rank {os.environ['RANK']}: {error}", file=sys.stderr, flush=True)
        if not self.server:
            time.sleep(_REPORT_SECONDS)
        os._exit(1)


def follow(model: str, tensor_parallel: int | None = None, **options: Any) -> NoReturn:
    """Be a rank other than 0 under torchrun, until the server closes or a rank fails."""
    Worker(count_ranks(tensor_parallel), None).run(model, options)


if __name__ == "__main__":
    Worker(int(sys.argv[1]), parent()).run(sys.argv[2], json.loads(sys.argv[3]))
