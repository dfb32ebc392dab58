"""L2's hit rates, from Nsight Compute."""

import csv
import os
import shutil
import subprocess
import sys

from warploom.bench import Refusal

HITS, MISSES = "lts__t_sectors_lookup_hit.sum", "lts__t_sectors_lookup_miss.sum"
SECONDS = 40
# The clocks and caches are left as they are, and a second pass runs the whole program again. By default every kernel
# would start with an empty L2, and so could hit nothing that the one before it wrote.
_OPTIONS = (
    *("--clock-control", "none", "--cache-control", "none", "--replay-mode", "application"),
    *("--profile-from-start", "off", "--metrics", f"{HITS},{MISSES}", "--csv", "--print-units", "base"),
)


def l2_lookups(program: str) -> list[tuple[float, float]]:
    """The sectors hit and missed by each kernel that a line of Python launches while its profiler is on."""
    if not (ncu := shutil.which("ncu")):
        raise Refusal("Nsight Compute's ncu is not on the PATH")
    words, environment = [ncu, *_OPTIONS, sys.executable, "-P", "-c", program], os.environ | {"LC_ALL": "C"}
    try:
        done = subprocess.run(words, env=environment, capture_output=True, text=True, errors="replace", timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise Refusal(f"ncu did not finish in {SECONDS} s") from None
    lines = done.stdout.splitlines()
    if done.returncode:
        causes = done.stderr.strip().splitlines()[-1:] + [line for line in lines if line.startswith("==ERROR==")]
        raise Refusal(f"ncu failed: {' '.join(causes[:2]) or done.returncode}")
    try:
        rows = list(csv.DictReader(line for line in lines if line.startswith('"')))
        hits, misses = (
            [float(row["Metric Value"].replace(",", "")) for row in rows if row["Metric Name"] == metric]
            for metric in (HITS, MISSES)
        )
        return list(zip(hits, misses, strict=True))
    except (KeyError, ValueError) as error:
        raise Refusal(f"ncu's report has no counts of L2's lookups ({error})") from error
