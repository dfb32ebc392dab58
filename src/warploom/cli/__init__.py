"""The `warploom` command. Each subcommand is a module with `add_arguments` and `run`, imported only if it is chosen."""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

import warploom
from warploom.bench import Refusal, one_line, progress, refusing

COMMANDS = {
    "try": ("try_model", "run a model on warploom, and show its speed and error beside stock PyTorch's"),
    "generate": ("generate", "stream a language model's answers, and show its speed beside the GPU's limit"),
    "serve": ("serve", "serve a language model over HTTP, with OpenAI's API"),
    "bench": ("bench", "time operators against their peers, show and compare saved runs, or load a server"),
    "probe": ("probe", "measure what is commonly claimed of Hopper, and give a verdict on each claim"),
    "plan": ("plan", "predict a collective or a model's step on a cluster, or export an NCCL tuner; needs no GPU"),
    "fit": ("fit", "fit a system to nccl-tests logs, for `plan`, and flag what looks unhealthy; needs no GPU"),
    "verify": ("verify", "check pipelines and collectives for deadlocks and races; needs no GPU"),
    "tune": ("tune", "find the fastest tilings for given shapes or a model, and save them for later runs"),
    "compile": ("compile_model", "fill the kernel cache for a model; needs no GPU"),
    "doctor": ("doctor", "check driver, NVRTC, GPU and cache, and say how to mend what is wrong"),
}
REFUSED, CRASHED, INTERRUPTED, PIPE_CLOSED = 2, os.EX_SOFTWARE, 128 + signal.SIGINT, 128 + signal.SIGPIPE
# Errors that the request or the machine is to blame for. They are named, since importing them could load torch.
_NO_BUGS = (
    ("torch", "OutOfMemoryError"),
    ("warploom.runtime.cache", "CacheMiss"),
    ("warploom.runtime.counters", "FallbackError"),
)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="warploom", description=warploom.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"warploom {warploom.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:
            module = import_module(f"warploom.cli.{module_name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def _no_bugs() -> tuple[type[Exception], ...]:
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in _NO_BUGS)
    return Refusal, ImportError, OSError, MemoryError, *filter(None, loaded)


def _perform(words: Sequence[str]) -> int:
    arguments = _parse(words)
    if arguments.command != "doctor":  # which reports it among its findings
        with refusing(ValueError):  # or a bad variable would be raised from whichever import first reads it
            import_module("warploom.runtime.settings")
    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints must stay out of the report
        outcome = arguments.run(arguments)
    print(json.dumps(outcome.data, indent=1) + "\n" if arguments.json else outcome.text(), end="", flush=True)
    if outcome.refusal:
        raise outcome.refusal
    return int(outcome.failed)


def _drop_unwritable_output() -> None:
    """Python would try to write it again at exit, complain, and change the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _perform(words)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`, of which no program complains
        return PIPE_CLOSED
    except _no_bugs() as error:
        progress(f"warploom {words[0]}: {one_line(error)}")
        return REFUSED
    except Exception:  # Python's own exit code would be 1, which a script takes for a regression
        progress(f"{traceback.format_exc()}This looks like a bug: please report it, with the lines above.")
        return CRASHED
    finally:
        _drop_unwritable_output()
