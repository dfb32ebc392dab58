"""`warploom bench serve`."""

import argparse
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from warploom.bench import Refusal, serving
from warploom.bench.serving import Load
from warploom.cli import options
from warploom.cli.output import Outcome, Part, table

NAME = "serve"
_LOAD = tuple(field.name for field in fields(Load))
OPTIONS = ("url", "api_key", *_LOAD)
_REQUESTS_A_STREAM = Load.requests // Load.streams
_TIMES = {"first_token": "first token", "inter_token": "inter-token", "per_token": "per token", "request": "request"}


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not JSON, or a file of it: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text} must hold a JSON object")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(f"options of `bench {NAME}`").add_argument
    count: dict[str, Any] = {"type": options.positive, "metavar": "N"}
    add("--url", help="the server's address, such as http://127.0.0.1:8000; required")
    add("--api-key", metavar="KEY", help="default: WARPLOOM_API_KEY")
    add("--model", help="default: the first that the server lists")
    add("--streams", **count, help=f"requests open at once (default: {Load.streams})")
    add("--requests", **count, help=f"in all (default: {_REQUESTS_A_STREAM} for each stream)")
    add("--prompt-tokens", **count, help=f"random words of one token each (default: {Load.prompt_tokens})")
    add("--output-tokens", **count, help=f"default: {Load.output_tokens}")
    add("--chat", action="store_true", default=None, help="use /chat/completions, not /completions")
    add("--schema", type=_json_object, metavar="JSON", help="a JSON schema for every answer, or its file")
    add("--logprobs", **count, help="ask for this many top logprobs with every token")
    add("--extra", type=_json_object, metavar="JSON", help="more fields for every request; null removes one")
    add("--disconnect", type=float, metavar="SHARE", help="of the requests, to drop at a random time (default: 0)")
    add("--timeout", type=options.positive, metavar="SECONDS", help=f"for each request (default: {Load.timeout})")


def _describe(found: dict[str, Any]) -> list[Part]:
    times = {_TIMES[name]: figures for name, figures in found["milliseconds"].items() if figures}
    parts: list[Part] = [
        f"{found['model']}, {found['streams']} streams, {found['seconds']:.2f} s: {found['completed']:,} requests"
        f" completed, {found['disconnected']:,} disconnected, {sum(found['errors'].values()):,} failed",
        f"Tokens: {found['prompt_tokens']:,} in ({found['cached_tokens']:,} cached), {found['output_tokens']:,} out",
        f"Throughput: {found['output_tokens_per_second']:,.1f} output tokens/s, {found['requests_per_second']:,.2f}"
        f" requests/s, with this client busy {found['client_busy']:.0%} of the time",
    ]
    if times:
        rows = ([name, *(f"{value:,.2f}" for value in figures.values())] for name, figures in times.items())
        parts += ["", table(("ms", *times["request"]), rows)]
    if found["without_usage"]:
        parts.append(f"{found['without_usage']:,} answers came with no usage, so each event was counted as one token.")
    return parts + [f"{count:,} failed: {why}" for why, count in found["errors"].items()]


def run(arguments: argparse.Namespace) -> Outcome:
    if not arguments.url:
        raise Refusal("name the server with --url, such as --url http://127.0.0.1:8000")
    if arguments.dtype:
        raise Refusal("--dtype is the server's to choose, and does not apply to serve")
    given = options.given(arguments, _LOAD)
    given.setdefault("requests", _REQUESTS_A_STREAM * given.get("streams", Load.streams))
    load = Load(**given)
    if not 0 <= load.disconnect <= 1:
        raise Refusal(f"--disconnect must be a share from 0 to 1, not {load.disconnect}")
    found = serving.measure(arguments.url, load, arguments.api_key or os.environ.get("WARPLOOM_API_KEY"))
    return Outcome(found, _describe(found), failed=bool(found["errors"]))
