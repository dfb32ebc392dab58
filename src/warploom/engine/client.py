"""The engine's core on a thread of its own, so that no interrupt can leave it half changed."""

import atexit
import contextlib
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch

from warploom.engine.core import EngineCore
from warploom.engine.lockstep import Call, Lockstep
from warploom.engine.messages import Abort, Finished, Message, Outputs, RequestId, Signal
from warploom.engine.metrics import Load, Monitor
from warploom.engine.request import RequestState
from warploom.engine.tp_group import TPGroup
from warploom.engine.waking import waking_once
from warploom.models.live import ModelWatch

CALL, CANCEL, PAUSE, RESUME, ABANDON, CLOSE = range(6)  # what callers ask of the thread
CLOSED = "the engine is closed"
_PAUSED_SECONDS = 0.01  # between the steps of a paused engine, in which its ranks hear from one another


class BaseClient:
    """The callers' side of a core, wherever that runs. Only `thread` gives requests their tokens and ends."""

    thread: threading.Thread

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.mail: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self.lock, self.closed = threading.Lock(), ""  # why; the lock lets no request in after that
        self.calls = 0
        self.requests: dict[RequestId, RequestState] = {}  # that have not ended
        # Nor been cancelled. It has no lock, since the garbage collector may cancel a stream on any thread.
        self.wanted: set[RequestId] = set()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        with self.lock:
            if self.closed or not self.thread.is_alive():
                raise RuntimeError(self.closed or "an engine does not survive a fork")
            yield

    def _post(self, call: Call) -> None:
        self.calls += 1
        self.mail.put((CALL, call))

    @contextlib.contextmanager
    def checking_call(self) -> Iterator[None]:
        """Around all that may refuse a call, of which other ranks must hear."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError), self._while_open():
                self._post(Call([]))
            raise

    def _admit(self, requests: list[RequestState], follows_gap: bool = False) -> None:
        for place, request in enumerate(requests):
            request.add = request.add._replace(id=(self.calls, place))
            self.monitor.submitted(request)
        self.requests.update(new := {request.add.id: request for request in requests})
        self.wanted.update(new)
        self._post(Call([request.add for request in requests], requests[0].stops if requests else (), follows_gap))

    def cancel(self, *requests: RequestState) -> None:
        self.mail.put((CANCEL, ids := [request.add.id for request in requests]))
        self.wanted.difference_update(ids)

    @waking_once()
    def _deliver(self, outputs: Outputs) -> list[RequestId]:
        """Returns those that have met a stop string. They drop the tokens of the steps that are in flight."""
        stopped = []
        for id, scores in outputs.scores:
            self.requests[id].scores.append(scores)
        for request, token in zip(map(self.requests.__getitem__, outputs.ids), outputs.tokens, strict=True):
            if not request.tokens:
                self.monitor.first_token(request)
            if request.accept(token):
                stopped.append(request.add.id)
                self.cancel(request)
        for finished in outputs.finished:
            self._end(finished)
        if outputs.preemptions:
            self.monitor.preempted(outputs.preemptions)
        return stopped

    def _end(self, finished: Finished, cause: BaseException | None = None) -> None:
        request = self.requests.pop(finished.id)
        self.wanted.discard(finished.id)
        finished = request.outcome(finished, cause)
        try:
            self.monitor.ended(request, finished)
        finally:
            request.end(finished, cause)


class ThreadClient(BaseClient):
    def __init__(self, core: EngineCore, name: str, watch: ModelWatch | None, tp: TPGroup | None) -> None:
        """watch: None where the weights are the engine's own."""
        super().__init__(Monitor(name, partial(Load.of, core.scheduler)))
        self.core, self.watch, self.lockstep = core, watch, Lockstep(tp) if tp else None
        self.queue, self.version = core.runner.queue, 0
        self.pausers: dict[threading.Event, threading.Thread] = {}  # a pause is the event that it has begun
        # The rest belongs to the engine's thread.
        self.pauses: set[threading.Event] = set()
        self.pauses_so_far = 0
        self.holding = self.resumed = self.abandoned = self.closing = self.over = False
        self.thread = threading.Thread(target=self._serve, name="warploom engine", daemon=True)
        self.thread.start()
        atexit.register(self.close)  # Python would stop a daemon in the middle of a PyTorch call, which aborts

    def add(self, requests: list[RequestState]) -> None:
        with self.checking_call(), self._while_open():
            version = self.watch.version() if self.watch else 0
            # Whether the weights may have been written since the last call. See guard.py.
            if follows_gap := bool(self.watch) and (not self.wanted or version != self.version):
                self.queue.follow_caller()
            self.version = version
            self._admit(requests, follows_gap)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses may overlap in any way. Steps go on when the last has ended."""
        self.pausers[begun := threading.Event()] = threading.current_thread()
        try:
            with self._while_open():
                self.mail.put((PAUSE, begun))
            begun.wait()
            try:
                yield
            finally:
                self.queue.follow_caller()
        finally:
            self.mail.put((RESUME, begun))
            del self.pausers[begun]

    def check_may_wait(self, request: RequestState) -> None:
        if request.add.id in self.wanted and threading.current_thread() in self.pausers.copy().values():
            raise RuntimeError("no step runs inside engine.paused(), so waiting there for a request would never end")

    def close(self) -> None:
        with self.lock:
            self.closed = CLOSED
            self.mail.put((CLOSE, None))
        self.thread.join()

    def abandon(self) -> None:
        """The engine is gone. Requests that remain run to their end; with none, its memory is free on return."""
        self.mail.put((ABANDON, None))
        if not self.requests and threading.current_thread() is not self.thread:
            self.thread.join()

    def _busy(self) -> bool:
        return self.core.busy or bool(self.lockstep and self.lockstep.awaiting)

    def _serve(self) -> None:
        self.queue.adopt_thread()
        with torch.inference_mode():
            while not self.over and (self._busy() or not self.abandoned):
                try:
                    self._step()
                except BaseException as error:  # even a tokenizer's panic, or those who wait would wait for ever
                    self._fail(error)
                if self.pauses and not self.core.in_flight:
                    for begun in self.pauses:
                        begun.set()
        atexit.unregister(self.close)
        lockstep, self.watch, self.lockstep = self.lockstep, None, None
        del self.core, self.monitor
        if lockstep:
            lockstep.tp.leave()

    def _step(self) -> None:
        self.core.wait()
        resting = _PAUSED_SECONDS if self.holding and not self.core.in_flight else 0
        inbox, aborted = self._read_mail(resting if self._busy() else None)
        if self.resumed and not self.pauses:
            self.resumed = False
            if self.watch and self.requests:
                self.version = self.watch.version()  # which raises if the engine no longer reads the model's weights
        closed = CLOSED if self.closing else ""
        if not self.lockstep:
            inbox += [Abort(aborted)] if aborted else []
            inbox += [Signal.PAUSE] if self.pauses else []
        elif self._busy():
            inbox, closed = self.lockstep.agree(aborted, (bool(self.pauses), self.pauses_so_far), self.closing)
        if closed:
            return self._end_all(closed)
        self.holding = Signal.PAUSE in inbox
        stopped = self._deliver(outputs := self.core.step(inbox))
        if self.lockstep and outputs.tokens:
            self.lockstep.note(outputs.tokens, stopped)

    def _read_mail(self, seconds: float | None) -> tuple[list[Message], list[RequestId]]:
        """All that has come, and the ids to abort. It waits so long for the first, or with None for ever."""
        inbox: list[Message] = []
        aborted: list[RequestId] = []
        while seconds != 0 or not self.mail.empty():
            try:
                (order, subject), seconds = self.mail.get(timeout=seconds), 0
            except Empty:
                break
            if order == CALL and self.lockstep:
                self.lockstep.calls.append(subject)
            elif order == CALL:
                inbox += subject.messages()
            elif order == CANCEL:
                aborted += subject
            elif order == PAUSE:
                self.pauses.add(subject)
                self.pauses_so_far += 1
            elif order == RESUME:
                self.pauses.discard(subject)
                self.resumed = True
            self.abandoned |= order == ABANDON
            self.closing |= order == CLOSE
        return inbox, aborted

    def _fail(self, error: BaseException) -> None:
        """No page can be trusted. A sharded engine fails for good, since the ranks' collectives are out of step."""
        traceback.clear_frames(error.__traceback__)  # or each failed request would keep the cache and activations
        if self.lockstep:
            error = self.lockstep.tp.fail(error)
        closed = f"the engine has failed, and every rank must make a new one: {error}" if self.lockstep else ""
        self._end_all(closed, error)

    def _end_all(self, closed: str, cause: BaseException | None = None) -> None:
        """Those that the core has yet to hear of too. Callers hear before the device has given up."""
        with self.lock:
            self._read_mail(0)
            self.closed = self.closed or closed
            self.over = bool(self.closed)
            ends = {id: Finished(id, "cancelled") for id in self.requests}
        for finished in (ends | {each.id: each for each in self.core.reset()}).values():
            with contextlib.suppress(BaseException):  # the first error may have come from a span's processor
                self._end(finished, cause)
        with contextlib.suppress(Exception):  # a device that has faulted raises again
            self.core.runner.drain()
