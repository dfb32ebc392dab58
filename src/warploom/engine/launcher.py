"""The process that starts the ranks of one machine, with torch.distributed's launcher, on the loopback address."""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
from multiprocessing.connection import Connection

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from warploom.engine.processes import ending, ignore_stop_signals, send

_HOST = "127.0.0.1"


def _store() -> dist.TCPStore:
    """The launcher's own would listen on every address. It takes this one instead, as another tenant of its port."""
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(_HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def launch(ranks: int, *words: str) -> None:
    """They inherit standard input. Returns when all have ended."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    store = _store()
    with tempfile.TemporaryDirectory(prefix="warploom-") as folder:  # or the launcher leaves one behind
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            logs_specs=DefaultLogsSpecs(folder),
            run_id="warploom",
            rdzv_backend="static",
            rdzv_endpoint=f"{_HOST}:{store.port}",
            rdzv_configs={"rank": 0},
            local_addr=_HOST,
            max_restarts=0,
            signals_to_handle="SIGQUIT",
        )
        elastic_launch(config, sys.executable)("-P", "-m", "warploom.engine.worker", str(ranks), *words)


if __name__ == "__main__":
    ignore_stop_signals(lambda *_: None)  # the ranks would inherit SIG_IGN
    logging.disable()  # the server reports a failure, once
    try:
        launch(int(sys.argv[1]), *sys.argv[2:])
    except ChildFailedError as error:  # the server hears this only if rank 0 could not tell it more
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # The rest have exited because of the one that was killed, or the launcher has terminated them.
        rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank]))
        with contextlib.suppress(OSError):
            send(Connection(0), ChildProcessError(f"rank {rank} {ending(codes[rank])}"))
    os._exit(0)  # unloading PyTorch is slow
