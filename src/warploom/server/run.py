"""The server's life: its signals, and the end of its engine."""

import gc
import logging
import signal
import socket

import uvicorn
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider

from warploom.engine.api import Engine
from warploom.server.app import create_app
from warploom.server.service import Settings
from warploom.server.sockets import BACKLOG

_DRAIN_SECONDS, _FAILED_DRAIN_SECONDS = 600, 5  # a client that has stopped reading must not keep us for ever
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, or they would send on one as we close it


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(engine, settings),
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)
        self.engine = engine

    async def on_tick(self, counter: int) -> bool:
        if self.engine._client.closed:
            self.should_exit, self.config.timeout_graceful_shutdown = True, _FAILED_DRAIN_SECONDS
        return await super().on_tick(counter)

    def serve_process(self, listener: socket.socket) -> str:
        """As the process's main work, until a signal or the engine's end. Returns why the engine ended, if it did."""
        metrics.set_meter_provider(MeterProvider([PrometheusMetricReader(scope_info_enabled=False)]))
        # uvicorn raises the signal again once it has drained, which by default would end us with the engine open.
        signal.signal(signal.SIGTERM, self.handle_exit)
        # A stream may write several events before it hears that its client has left, and asyncio warns of each.
        logging.getLogger("asyncio").addFilter(lambda record: record.msg != "socket.send() raised exception.")
        gc.freeze()  # or each full collection would stall every stream to walk PyTorch's and Transformers' modules
        self.run([listener])
        return self.engine._client.closed
