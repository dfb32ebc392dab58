"""Starting the processes of an engine's cores. It imports little, so that they load PyTorch while their parent does.

The parent holds one end of a socket pair, and the other is the standard input of the launcher and of every rank. Rank 0
talks on it, and all watch it: it closes however the parent ends. They have sessions of their own, which a signal to the
parent's process group does not reach.
"""

import contextlib
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

_EXIT_SECONDS = 10.0


def _torchrun_ranks() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def is_follower() -> bool:
    """Whether torchrun started this process as a rank other than 0, which has a core and no server."""
    return bool(_torchrun_ranks() and int(os.environ["RANK"]))


def count_ranks(tensor_parallel: int | None) -> int:
    if tensor_parallel is not None and tensor_parallel < 1:
        raise ValueError(f"tensor_parallel is {tensor_parallel}, but must be at least 1")
    started = _torchrun_ranks()
    if started and tensor_parallel and started != tensor_parallel:
        raise ValueError(f"tensor_parallel is {tensor_parallel}, but torchrun's world size is {started}")
    return started or tensor_parallel or 1


class CoreProcesses:
    """Returns at once. Under torchrun it starts only rank 0, and `worker.follow` is each of the others.

    options: those of `Engine`, as JSON values.
    """

    def __init__(self, model: str, tensor_parallel: int | None = None, **options: Any) -> None:
        ranks = count_ranks(tensor_parallel)
        module = "launcher" if ranks > 1 and not _torchrun_ranks() else "worker"
        command = [sys.executable, "-P", "-m", f"warploom.engine.{module}", str(ranks), model, json.dumps(options)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        (self.connection, theirs), self.closed = Pipe(), False
        with theirs:  # and what a library prints there goes to standard error
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=2, env=environment, start_new_session=True
            )

    def hang_up(self) -> None:
        """Makes the cores exit. Closing the descriptor would not wake a thread that is using it."""
        with socket.fromfd(self.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as ours:
            ours.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Any thread may call it, any number of times."""
        self.closed = True
        self.hang_up()
        try:
            self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot die
                self.process.wait(_EXIT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def ending(code: int) -> str:
    """A process's return code, in words."""
    return f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def ignore_stop_signals(handler: Any = signal.SIG_IGN) -> None:
    """A service manager or torchrun may send them to every process, but it is the server that says when cores end."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, handler)


def parent() -> Connection:
    """In a process that `CoreProcesses` started. No library may read or inherit its standard input after this."""
    connection = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection


def hung_up(connection: Connection, seconds: float) -> bool:
    """Waits so long for it, and reads nothing."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(seconds * 1000))


def send(connection: Connection, message: Any) -> None:
    """With plain pickle, since `Connection.send` copies a table of reducers each time."""
    connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
