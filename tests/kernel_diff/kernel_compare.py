"""Show with no GPU that the working tree launches the same machine code as BASE, in the same way.

Exits with 1 if a call differs or is gone, and with 2 if a revision could not be run. Kernels' names may differ.
"""

import argparse
import contextlib
import difflib
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import files
from itertools import islice
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORKER = Path(__file__).resolve().relative_to(ROOT).with_name("kernel_worker.py")
# ELF64: where the section table lies and what is in it, a section's header, and a symbol.
TABLE, SECTION, SYMBOL = struct.Struct("<40xQ12xHH"), struct.Struct("<I20xQQ24x"), struct.Struct("<6xHQQ")
SCALAR_BYTES = 8


class Failure(Exception):
    pass


def check_out(base, folder):
    if (Path(base) / "src/warploom").is_dir():
        return Path(base).resolve()
    archive = subprocess.run(["git", "-C", ROOT, "archive", base, "--", "src", "tests"], stdout=subprocess.PIPE)
    if archive.returncode:
        raise Failure(f"{base} is neither a revision nor a checkout's folder")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder)


def start_worker(tree, store, families):
    """A revision that has no corpus borrows this one's."""
    home = tree if (tree / WORKER).exists() else ROOT
    path = os.pathsep.join(map(str, (tree / "src", home / "tests", *sorted((home / "tests").glob("*/")))))
    variables = os.environ | {"PYTHONPATH": path, "WARPLOOM_TUNING": "off", "WARPLOOM_DISABLE": ""}
    command = [sys.executable, home / WORKER, store, *families]
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def describe_and_compile(trees, store, families):
    """Each tree's calls. A launch whose source is the same in both needs no compiling."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start_worker(tree, store, families)) for tree in trees]
        lines = [worker.stdout.readline() for worker in workers]
        if not all(lines):
            raise Failure(f"{'the working tree' if lines[0] else 'BASE'} could not list its launches")
        old, new = map(json.loads, lines)
        pairs = [(a["source"], b["source"]) for call in old for a, b in zip(old[call], new.get(call, ()), strict=False)]
        for side, worker in enumerate(workers):
            keys = {pair[side] for pair in pairs if pair[0] != pair[1] and not (store / f"{pair[side]}.cubin").exists()}
            if keys:
                print(f"Compiling {len(keys)} kernels of {('BASE', 'the working tree')[side]} ...", file=sys.stderr)
            worker.communicate("\n".join(keys))
            if worker.returncode:
                raise Failure("a kernel did not compile")
    return old, new


def machine_code(cubin):
    """The instructions, and the tables that they could read.

    Whole cubins differ after any renaming, and every global constexpr is stored in them though the code has its value.
    """
    table, count, names = TABLE.unpack_from(cubin)
    headers = list(SECTION.iter_unpack(cubin[table : table + count * SECTION.size]))
    contents = [cubin[start : start + size] for _, start, size in headers]
    sections = [(contents[names][name:].partition(b"\0")[0], contents[i]) for i, (name, _, _) in enumerate(headers)]
    code = [content for name, content in sections if re.match(rb"\.text\.|\.nv\.constant[23]", name)]
    arrays = [
        contents[section][start : start + size]
        for section, start, size in SYMBOL.iter_unpack(dict(sections)[b".symtab"])
        if size > SCALAR_BYTES and section < count and sections[section][0] == b".nv.global.init"
    ]
    return code, sorted(arrays)


def resources(log):
    return ", ".join(re.findall(r"\d+ (?:registers|barriers|bytes (?:smem|stack frame|spill \w+))", log))


def disassemble(path):
    """Without addresses and labels' numbers, which one more instruction would shift all the way down."""
    tool = next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    listing = subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout
    return [re.sub(r"\.L_x_\d+", ".L", line) for line in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*;)", listing)]


@cache
def code_differences(store, *keys):
    if keys[0] == keys[1]:
        return []
    old, new = (machine_code((store / f"{key}.cubin").read_bytes()) for key in keys)
    before, after = (resources((store / f"{key}.log").read_text()) for key in keys)
    return [] if (old, before) == (new, after) else [f"machine code of {before}", f"          is now {after}"]


def listing_differences(store, keys, most_lines):
    old, new = (disassemble(store / f"{key}.cubin") for key in keys)
    yield f"{len(old)} -> {len(new)} instructions"
    if old == new:
        yield "they read the same: a branch's target, the scheduling or a table of constants differs"
    yield from islice(
        difflib.unified_diff(old, new, *(f"{store / key}.cubin" for key in keys), lineterm=""), most_lines
    )


def launch_differences(old, new):
    for field in old | new:
        if field not in ("kernel", "source") and old.get(field) != new.get(field):
            yield f"{field}: {old.get(field)} -> {new.get(field)}"


def renumbered(launches):
    """With address slots numbered as they are first used. That hides two that have changed places throughout."""
    slots = {}

    def renumber(kind, *fields):
        if kind == "TensorMap":  # whose first field is a layout, which starts with its slot
            return [kind, renumber("Layout", *fields[0]), *fields[1:]]
        at = int(kind == "Address")
        slot = fields[at] if kind == "Number" else slots.setdefault(fields[at], len(slots))
        return [kind, *fields[:at], slot, *fields[at + 1 :]]

    return [{key: renumber(*got) if key.startswith("slot") else got for key, got in each.items()} for each in launches]


def call_differences(old, new, options, listed):
    if options.renumbered:
        old, new = renumbered(old), renumbered(new)
    if len(old) != len(new):
        yield " -> ".join(str([launch["kernel"] for launch in side]) for side in (old, new))
        return
    for before, after in zip(old, new, strict=True):
        keys = before["source"], after["source"]
        code = code_differences(options.cache, *keys)
        found = [*islice(launch_differences(before, after), options.lines), *code]
        if code and keys not in listed and len(listed) < options.listings:
            listed.add(keys)
            found += listing_differences(options.cache, keys, options.lines)
        if found:
            yield after["kernel"]
            yield from (f"  {line}" for line in found)


def report(old, new, options):
    differing, listed = 0, set()
    for call in old:
        if lines := list(call_differences(old[call], new.get(call, []), options, listed)):
            differing += 1
            print(call, *lines, sep="\n  ")
    for call in new:
        if call not in old:
            print(f"{call} is new")
    kernels = {launch["source"] for launches in old.values() for launch in launches}
    print(f"{differing} of {len(old)} calls differ ({len(kernels)} kernels)")
    return differing


def main(arguments=None):
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warploom-compare-kernels"
    parser = argparse.ArgumentParser("scripts/compare-kernels", description=__doc__)
    parser.add_argument("base", metavar="BASE", help="a git revision, or the folder of another checkout")
    parser.add_argument("families", metavar="FAMILY", nargs="*", help="of kernel_corpus.py (default: all)")
    parser.add_argument("--renumbered", action="store_true", help="allow other slot numbers, as after a new argument")
    parser.add_argument("--listings", type=int, default=3, help="kernels to disassemble (default: %(default)s)")
    parser.add_argument("--lines", type=int, default=40, help="to print of each difference (default: %(default)s)")
    parser.add_argument("--cache", type=Path, default=home, help="for compiled kernels (default: %(default)s)")
    options = parser.parse_intermixed_args(arguments)
    options.cache.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            old, new = describe_and_compile((check_out(options.base, folder), ROOT), options.cache, options.families)
    except Failure as failure:
        print(f"compare-kernels: {failure}", file=sys.stderr)
        return 2
    return 1 if report(old, new, options) else 0


if __name__ == "__main__":
    sys.exit(main())
