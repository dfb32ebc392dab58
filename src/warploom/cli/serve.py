"""`warploom serve`."""

import argparse
import os
import re
import socket

from warploom.bench import Refusal, progress, refusing
from warploom.cli import options
from warploom.cli.output import Outcome
from warploom.engine.processes import CoreProcesses, is_follower
from warploom.server.sockets import listen, url

KEY_VARIABLE = "WARPLOOM_API_KEY"
_SIZES = "max_context", "max_batch", "max_step_tokens", "kv_cache_bytes", "host_cache_bytes"
_ENGINE_OPTIONS = "dtype", "revision", "quantize", "prefix_cache", *_SIZES
_LIMITS = "max_requests", "max_body_bytes"


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_engine(parser)
    add = parser.add_argument
    add("--tensor-parallel", type=options.positive, metavar="N", help="GPUs (default: 1, or torchrun's world size)")
    add("--max-step-tokens", type=options.positive, metavar="N", help="default: as in wl.Engine")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="share no pages between requests")
    add("--without", action="append", default=[], metavar="NAME", help="turn off a key of the generation_config")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    add("--port", type=_port, default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help=f"for every route but /health (default: ${KEY_VARIABLE}, or else none)")
    add("--served-model-name", metavar="NAME", help="what requests call the model (default: MODEL)")
    add("--max-requests", type=options.positive, metavar="N", help="that wait or run; more get 429 (default: 2048)")
    add("--max-body-bytes", type=options.size, metavar="SIZE", help="a larger body gets 413 (default: 8 MiB)")


def _api_key(given: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and not re.fullmatch("[!-~]+", key := key.strip()):  # an empty one must not open the server
        raise Refusal(f"{KEY_VARIABLE if given is None else '--api-key'} must be ASCII with no spaces, and not empty")
    return key


def _serve(arguments: argparse.Namespace, key: str | None, listener: socket.socket, cores: CoreProcesses) -> Outcome:
    """Its imports take seconds, in which the cores do their own."""
    from warploom.engine.remote import ProcessEngine
    from warploom.server.run import Server
    from warploom.server.service import Settings

    name = arguments.served_model_name or arguments.model
    without = tuple(each.replace("-", "_") for each in arguments.without)
    with refusing(TypeError, RuntimeError):
        engine = ProcessEngine(cores)
    with engine:
        with options.refusing_request():
            server = Server(engine, Settings(name, key, without=without, **options.given(arguments, _LIMITS)))
        progress(f"Serving {name} at {url(listener)}/v1")
        if failure := server.serve_process(listener):
            progress(f"warploom serve: {failure}")
    return Outcome({"model": name, "error": failure or None}, [], failed=bool(failure))


@refusing(ValueError)  # how the engine refuses
def run(arguments: argparse.Namespace) -> Outcome:
    model, engine_options = os.path.expanduser(arguments.model), options.given(arguments, _ENGINE_OPTIONS)
    if is_follower():
        from warploom.engine.worker import follow

        follow(model, arguments.tensor_parallel, **engine_options)
    key = _api_key(arguments.api_key)
    with refusing(OSError, UnicodeError, prefix=f"cannot listen on {arguments.host}, port {arguments.port}: "):
        listener = listen(arguments.host, arguments.port)
    progress(f"Loading {model}, and starting the engine ...")
    with listener, CoreProcesses(model, arguments.tensor_parallel, **engine_options) as cores:
        return _serve(arguments, key, listener, cores)
