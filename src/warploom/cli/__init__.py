"""The `warploom` command. Each subcommand is a module with `add_arguments` and `run`, imported only if it is chosen."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from importlib import import_module

import warploom
from warploom.bench import Refusal, one_line

COMMANDS = {
    "try": ("try_model", "run a model on warploom, and show its speed and error beside stock PyTorch's"),
    "generate": ("generate", "stream a language model's answers, and show its speed beside the card's limit"),
    "bench": ("bench", "race operators against their peers, or show and compare saved runs"),
    "probe": ("probe", "measure what is commonly claimed of Hopper, and give a verdict on each claim"),
    "plan": ("plan", "predict a collective or a model's step on a cluster, or export an NCCL tuner; needs no GPU"),
    "fit": ("fit", "fit a system to nccl-tests logs, for `plan`, and flag what looks unhealthy; needs no GPU"),
    "verify": ("verify", "check pipelines and collectives for deadlocks and races; needs no GPU"),
    "tune": ("tune", "find the fastest tilings for given shapes or a model, and save them for later runs"),
    "compile": ("compile_model", "fill the kernel cache for a model; needs no GPU"),
    "doctor": ("doctor", "check driver, NVRTC, card and cache, and say how to mend what is wrong"),
}
REFUSED, INTERRUPTED = 2, 130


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


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if words is None else words)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints must stay out of the report
            outcome = arguments.run(arguments)
    except (Refusal, ImportError, OSError) as error:
        print(f"warploom {arguments.command}: {one_line(error)}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
    if arguments.json:
        print(json.dumps(outcome.data, indent=1))
    else:
        outcome.show()
    return int(outcome.failed)
