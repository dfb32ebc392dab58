"""The tuner table, and the plugin through the C interface that NCCL uses."""

import contextlib
import ctypes
import os
import shlex
import subprocess
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_ulong, c_void_p
from dataclasses import replace
from pathlib import Path

import pytest
from plan_helpers import planned, refusal, shown

from warploom.planner import load_system, predict, tuner
from warploom.planner.layouts import Cluster

# NCCL's numbering.
COLLECTIVES = ["broadcast", "reduce", "allgather", "reducescatter", "allreduce"]
ALGORITHMS = ["tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat"]
PROTOCOLS = ["ll", "ll128", "simple"]
ENTRIES = [(algorithm, protocol) for algorithm in ALGORITHMS for protocol in PROTOCOLS]
WARN, INVALID_USAGE = 2, 5
ROWS = "allreduce,0,1024,tree,ll128,0,1,8\nallreduce,1025,18446744073709551615,nvls,simple,0,-1,-1,-1,-1\n"
TABLE = "# warploom-tuner version 1\n" + ROWS

# ctypes cannot take variable arguments, so this formats them first.
LOGGER = """
#include <stdarg.h>
#include <stdio.h>
void (*sink)(int, const char *);
void logger(int level, unsigned long flags, const char *file, int line, const char *format, ...) {
  char text[4096];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  sink(level, text);
}
"""


class V4(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("init", CFUNCTYPE(c_int, c_size_t, c_size_t, c_void_p, POINTER(c_void_p))),
        ("get", CFUNCTYPE(c_int, c_void_p, c_int, c_size_t, c_int, c_void_p, c_int, c_int, c_int, POINTER(c_int))),
        ("destroy", CFUNCTYPE(c_int, c_void_p)),
    )


class Communicator:
    def __init__(self, plugin, logger, ranks, nodes):
        self.plugin, self.context, self.warnings = plugin, c_void_p(), []
        sink = CFUNCTYPE(None, c_int, c_char_p)(self._note)
        c_ulong.in_dll(logger, "sink").value = ctypes.cast(sink, c_void_p).value
        self.result = plugin.init(ranks, nodes, ctypes.cast(logger.logger, c_void_p), byref(self.context))

    def _note(self, level, text):
        if level == WARN:
            self.warnings.append(text.decode(errors="replace"))

    def ask(self, collective, nbytes, *, unavailable=(), grouped=1, registered=0, algorithms=7, fp8=False):
        """The entry that the plugin set to 0, or None. It may touch no other."""
        before = [-1.0 if entry in unavailable else 10.0 + index for index, entry in enumerate(ENTRIES)]
        before = [
            cost * 1024 if fp8 and name == "ring" else cost for cost, (name, _) in zip(before, ENTRIES, strict=True)
        ]
        costs, channels = (c_float * len(before))(*before), c_int(0)
        number = COLLECTIVES.index(collective) if collective in COLLECTIVES else collective
        assert not self.plugin.get(self.context, number, nbytes, grouped, costs, algorithms, 3, registered, channels)
        self.channels = channels.value
        changed = [index for index, cost in enumerate(costs) if cost != before[index]]
        assert [costs[index] for index in changed] in ([], [0])
        return ENTRIES[changed[0]] if changed else None


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", os.environ.get("CC", "cc") + " -Wall -Wextra -pedantic -Werror")
        built = planned("--plugin", folder / "tuner.so")["tuner"]["environment"]["NCCL_TUNER_PLUGIN"]
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "log.so"], input=LOGGER.encode(), check=True)
    return V4.in_dll(ctypes.CDLL(built), "ncclTunerPlugin_v4"), ctypes.CDLL(folder / "log.so")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", str(tmp_path / "tuner.csv"))
    return tmp_path / "tuner.csv"


@pytest.fixture
def connect(libraries, path):
    with contextlib.ExitStack() as stack:

        def connect(content=None, ranks=8, nodes=1):
            if content is not None:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
            made = Communicator(*libraries, ranks, nodes)
            stack.callback(made.plugin.destroy, made.context)
            return made

        yield connect


def obeys_the_table(comm):
    found = [comm.ask("allreduce", size) for size in (0, 1024, 1025, 2**64 - 1)]
    return found == [("tree", "ll128")] * 2 + [("nvls", "simple")] * 2


@pytest.mark.parametrize(
    ("system", "gpus", "nodes"),
    [("h100-sxm", 8, 1), ("h100-sxm", 64, 8), ("a100-sxm", 4, 1), ("gb200-nvl72", 72, 1), ("gb200-nvl72", 144, 2)],
)
def test_an_exported_table_makes_the_plugin_choose_as_the_model_does(connect, path, system, gpus, nodes):
    report = planned("--system", system, "--gpus", gpus, "--tuner", path)["tuner"]
    assert report["communicators"] == [{"nodes": nodes, "ranks": gpus}]
    comm, other = connect(ranks=gpus, nodes=nodes), connect(ranks=gpus + 1, nodes=nodes)
    assert (comm.result, comm.warnings) == (0, [])
    rows = [line.split(",") for line in path.read_text().splitlines() if not line.startswith("#")]
    assert {row[5] for row in rows} == {"0"}
    for name in COLLECTIVES:
        bounds = [(int(row[1]), int(row[2])) for row in rows if row[0] == name]
        assert [low for low, _ in bounds] + [2**64] == [0] + [high + 1 for _, high in bounds]
        for size in {min(max(size, 1), 2**45) for pair in bounds for size in pair} | {4**n for n in range(18)}:
            modelled = (name, None) if name in COLLECTIVES[2:] else ("allgather", "ring")
            best = predict(modelled[0], size, system=system, gpus=gpus, algorithm=modelled[1])
            assert (comm.ask(name, size), comm.channels) == ((best.algorithm, best.protocol), 0)
            assert (other.ask(name, size), other.channels) == (None, 0)


def test_a_released_table_is_obeyed(connect):
    comm = connect((Path(__file__).parents[1] / "released/tuner.csv").read_bytes(), ranks=16, nodes=2)
    found = [comm.ask("allreduce", size) for size in (566827, 566828, 1326639, 2**40)]
    assert found == [("tree", "ll"), ("tree", "ll128"), ("ring", "ll"), ("nvls_tree", "simple")]
    assert [comm.ask(name, 8951414) for name in COLLECTIVES[:4]] == [("ring", "ll128")] * 4 and not comm.warnings


def test_every_name_has_nccls_number(connect):
    rows = [(name, index, entry) for name in COLLECTIVES for index, entry in enumerate(ENTRIES)]
    comm = connect("".join(f"{name},{size},{size},{','.join(entry)},0,-1,-1\n" for name, size, entry in rows))
    assert [comm.ask(name, size) for name, size, _ in rows] == [entry for *_, entry in rows]
    assert comm.ask(8, 1) is None  # all-to-all
    assert comm.ask("reduce", ENTRIES.index(("pat", "simple")), algorithms=6) is None


def test_the_first_row_that_matches_and_can_run_wins(connect):
    comm = connect(
        "allreduce,0,99,pat,simple,0,2,8\n"
        "allreduce,0,99,tree,ll,0,1,8,4,-1\n"
        "allreduce,0,99,tree,simple,12,1,8,-1,1\n"
        "allreduce,0,99,nvls,simple,-1,1,8\n"
        "allreduce,0,99,ring,ll,0,-1,-1\n"
    )
    assert (comm.ask("allreduce", 8), comm.channels) == (("nvls", "simple"), 0)
    assert comm.ask("allreduce", 8, grouped=4) == ("tree", "ll")
    assert (comm.ask("allreduce", 8, registered=1), comm.channels) == (("tree", "simple"), 12)
    assert comm.ask("allreduce", 8, unavailable=[("nvls", "simple")]) == ("ring", "ll")
    assert (comm.ask("allreduce", 8, registered=1, unavailable=ENTRIES), comm.channels) == (None, 0)
    assert (comm.ask("allreduce", 100), comm.ask("allgather", 8), comm.channels) == (None, None, 0)


def test_an_fp8_sum_is_not_forced_onto_a_long_ring(connect):
    comm = connect("".join(f"{name},0,99,ring,simple,0,-1,-1\n" for name in COLLECTIVES), ranks=9, nodes=2)
    ring = "ring", "simple"
    assert [comm.ask(name, 8) for name in COLLECTIVES] == [ring] * 5
    assert [comm.ask(name, 8, fp8=True) for name in COLLECTIVES] == [ring, None, ring, None, None]
    assert comm.ask("reduce", 8, fp8=True, unavailable=[each for each in ENTRIES if each[0] != "ring"]) == ring


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        ROWS.rstrip(),
        "\ufeff" + ROWS,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.upper(),
        "\n" + TABLE.replace("\n", "\n \t\n,,,,,,,,,\n"),
        TABLE.replace(",", " , "),
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace("\n", ",,\n"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.splitlines()),
        "# " + "long " * 999 + "\n" + TABLE,
    ],
    ids=lambda text: repr(text[:34]),
)
def test_a_table_is_read_however_it_was_saved(connect, text):
    comm = connect(text)
    assert (comm.result, comm.warnings, obeys_the_table(comm)) == (0, [], True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("My table", "needs 8 to 10 fields, and has 1"),
        ("allreduce,0,9999,ring,ll,0,1", "and has 7"),
        ("allreduce,0,9999,ring,ll,0,1,8,-1,-1,5", "and has 11"),
        ("alreduce,0,9999,ring,ll,0,1,8", "'alreduce' is not a collective"),
        ("allreduce,-1,9999,ring,ll,0,1,8", "'-1' is not a size"),
        ("allreduce,0,64K,ring,ll,0,1,8", "'64K' is not a size"),
        ("allreduce,0,1.84467E+19,ring,ll,0,1,8", "is not a size"),
        ("allreduce,0,18446744073709551616,ring,ll,0,1,8", "is not a size"),
        ("allreduce,9999,0,ring,ll,0,1,8", "from the smallest up"),
        ("allreduce,0,9999,%s%n,ll,0,1,8", "'%s%n' is not an algorithm"),
        ("allreduce,0,9999,ring,ll64,0,1,8", "'ll64' is not a protocol"),
        ("allreduce,0,9999,ring,ll,65,1,8", "'65' is not a channel count"),
        ("allreduce,0,9999,ring,ll,0,,8", "'' is not a node count"),
        ("allreduce,0,9999,ring,ll,0,1,4294967304", "is not a rank count"),
        ("allreduce,0,9999,ring,ll,0,1,8,any", "'any' is not a count of grouped"),
        ("allreduce,0,9999,ring,ll,0,1,8,-1,2", "'2' is not 0, 1 or -1"),
        pytest.param("allreduce,0,9999,ring,ll,0,1,8" + " " * 2000 + "0", "longer than 1024", id="long"),
    ],
)
def test_a_malformed_row_is_reported_and_changes_nothing(connect, path, row, cause):
    comm = connect(f"\r\n{row}\r\n{TABLE}")
    (warning,) = comm.warnings
    assert f"{path} line 2 is ignored" in warning and cause in warning
    assert comm.result == 0 and obeys_the_table(comm)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file or directory"),
        (ROWS + "# Warploom-Tuner Version 2\n", "has version 2, but this plugin reads version 1"),
        (TABLE.encode("utf-16"), "save it as UTF-8"),
        ("", "has no valid row"),
    ],
    ids=["missing", "newer", "utf-16", "empty"],
)
def test_a_table_that_cannot_be_read_stops_the_communicator(connect, content, cause):
    comm = connect(content)
    assert comm.result == INVALID_USAGE and cause in comm.warnings[0]
    assert comm.ask("allreduce", 8) is None


def test_a_folder_is_no_table_and_the_default_is_nccls_usual_file(connect, path, monkeypatch):
    path.mkdir()
    assert "Is a directory" in connect().warnings[0]
    (path / "nccl_tuner.conf").write_text(TABLE)
    monkeypatch.chdir(path)
    monkeypatch.delenv("NCCL_TUNER_CONFIG_FILE")
    assert obeys_the_table(connect())


def test_the_table_states_its_version_and_a_systems_name_stays_a_comment(connect):
    system = replace(load_system("h100-sxm"), name="é\nallreduce,0,99,pat,simple,0,-1,-1\r" * 50)
    text = tuner.table([Cluster(system, 8, 1)])
    assert text.startswith("# warploom-tuner version 1\n")
    comm = connect(text)
    assert comm.warnings == [] and comm.ask("allreduce", 8)[0] != "pat"


def test_the_printed_variables_survive_a_shell(tmp_path):
    table, plugin = tmp_path / "it's $HOME.csv", tmp_path / "-a b;.so"
    lines = shown("--tuner", table, "--plugin", plugin).splitlines()[-2:]
    expected = [f"NCCL_TUNER_PLUGIN={plugin}", f"NCCL_TUNER_CONFIG_FILE={table}"]
    assert [shlex.split(line) for line in lines] == [["export", each] for each in expected]
    assert set(tmp_path.iterdir()) == {table, plugin}


def test_one_gpu_a_node_gets_a_warning_about_pat(path):
    assert "PAT" in shown("--gpus", 8, "--nodes", 8, "--tuner", path)
    assert "PAT" not in shown("--gpus", 16, "--nodes", 8, "--tuner", path)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "or set CC"), ("cc --no-such-flag", "no-such-flag")])
def test_a_failed_build_names_its_cause_and_keeps_the_old_files(tmp_path, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    (plugin := tmp_path / "tuner.so").write_text("old")
    assert cause in refusal("--plugin", plugin, "--tuner", tmp_path / "tuner.csv")
    assert list(tmp_path.iterdir()) == [plugin] and plugin.read_text() == "old"
