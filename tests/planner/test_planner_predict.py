"""`wl.planner.predict`, and the crossovers that the Communicator and the tuner take from the same model."""

import random
import subprocess
import sys
from itertools import pairwise

import pytest

from warploom.planner import Network, System, predict
from warploom.planner.model import COLLECTIVES
from warploom.planner.prediction import crossovers
from warploom.planner.presets import SYSTEMS, preset_for
from warploom.planner.systems import Domain, Gpu, Kernels
from warploom.planner.units import LARGEST, parse_size


def h100(nbytes, gpus=8, collective="all_reduce", **options):
    return predict(collective, nbytes, system="h100-sxm", gpus=gpus, **options)


def cases(count):
    draw = random.Random(7)
    for _ in range(count):
        gpus = draw.choice([2, 3, 4, 7, 8, 9, 16, 24, 72, 73, 1000, 100_000])
        where = {"system": draw.choice(list(SYSTEMS)), "gpus": gpus, "library": draw.choice(["nccl", "warploom"])}
        yield draw.choice(COLLECTIVES), where, sorted(int(2 ** draw.uniform(0, 40)) for _ in range(6))


def test_the_planner_imports_nothing_heavy():
    code = (
        "import sys, warploom as wl; wl.planner.predict('all_reduce', 8, system='gh200', gpus=8);"
        "print({'torch', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_prediction_adds_up_and_grows_with_size():
    for collective, where, sizes in cases(150):
        found = [predict(collective, size, **where) for size in sizes]
        assert all(0 < small.microseconds <= large.microseconds for small, large in pairwise(found))
        for each in found:
            factor = (2 if collective == "all_reduce" else 1) * (1 - 1 / each.gpus)
            assert each.latency_microseconds > 0 and each.bandwidth_microseconds > 0
            assert each.microseconds == pytest.approx(each.latency_microseconds + each.bandwidth_microseconds)
            assert each.algorithm_bandwidth == pytest.approx(each.nbytes / each.microseconds / 1e3)
            assert each.bus_bandwidth == pytest.approx(each.algorithm_bandwidth * factor)


def test_each_alternative_is_what_asking_for_it_gives():
    for collective, where, sizes in cases(40):
        best = predict(collective, sizes[3], **where)
        for algorithm, protocol, microseconds, reason in best.alternatives:
            if microseconds is None:
                with pytest.raises(ValueError, match=reason):
                    predict(collective, sizes[3], algorithm=algorithm, protocol=protocol, **where)
                continue
            asked = predict(collective, sizes[3], algorithm=algorithm, protocol=protocol, **where)
            assert asked.microseconds == microseconds
            assert microseconds >= best.microseconds or algorithm == "halving_doubling"


def test_crossovers_are_exact_and_cover_every_size():
    for collective, where, _ in cases(60):
        ranges = crossovers(collective, **where)
        assert ranges[-1].largest_bytes == LARGEST
        for below, above in pairwise(ranges):
            assert below.largest_bytes < above.largest_bytes
            for size, expected in ((below.largest_bytes, below), (below.largest_bytes + 1, above)):
                found = predict(collective, size, **where)
                assert (found.algorithm, found.protocol) == expected[1:]


def test_crossovers_keep_to_the_algorithms_given():
    ranges = crossovers(
        "all_reduce", system="a100", gpus=8, library="warploom", algorithms=["ring", "one_shot", "nvls"]
    )
    assert [each.algorithm for each in ranges] == ["one_shot", "ring"]


@pytest.mark.parametrize(("gpus", "gain"), [(2, 0.60), (4, 1.03), (6, 1.21), (8, 1.30)])
def test_nvls_gains_what_was_measured_over_a_ring(gpus, gain):
    ring, nvls = (h100("8GiB", gpus, algorithm=name).microseconds for name in ("ring", "nvls"))
    assert ring / nvls == pytest.approx(gain, rel=0.05)


def test_latency_grows_with_the_ranks_in_a_ring_and_with_their_logarithm_in_a_tree():
    def steps(algorithm):
        times = [h100(8, gpus, algorithm=algorithm, protocol="ll").microseconds for gpus in (512, 1024, 2048)]
        return (times[2] - times[1]) / (times[1] - times[0])

    assert [steps(name) for name in ("ring", "tree", "halving_doubling")] == pytest.approx([2, 1, 1], rel=0.02)


def test_the_network_sets_the_pace_across_nodes():
    assert h100("64G", 64, network=Network(bandwidth=10), algorithm="ring").bus_bandwidth == pytest.approx(80, rel=0.01)
    assert h100("64G", 10, nodes=10, network=Network(bandwidth=10)).bus_bandwidth == pytest.approx(10, rel=0.01)
    shared = Network(bandwidth=10, domain_bandwidth=20)
    assert h100("64G", 64, network=shared, algorithm="ring").bus_bandwidth == pytest.approx(20, rel=0.01)
    assert h100("1G", network="efa") == h100("1G")
    # All that an all-to-all sends to the other 56 GPUs leaves by the sender's own NIC.
    spread = h100(64e9, 64, "all_to_all", network=Network(bandwidth=10))
    assert spread.bandwidth_microseconds == pytest.approx(56e9 / 10e3)


def test_a_rack_is_one_domain_and_direct_links_are_not_a_switch():
    rack, racks = (predict("all_reduce", "64M", system="gb200-nvl72", gpus=gpus) for gpus in (72, 144))
    assert (rack.nodes, rack.algorithm, racks.nodes, racks.algorithm) == (18, "nvls", 36, "nvls_tree")
    two, four = (predict("all_reduce", "8G", system="gh200", gpus=gpus).bus_bandwidth for gpus in (2, 4))
    assert two / four == pytest.approx(1 / 3, rel=0.05)


def test_a_pcie_link_also_carries_what_an_all_to_all_sends_to_other_nodes():
    spread = predict("all_to_all", 16e9, system="pcie", gpus=16, network=Network(bandwidth=1000))
    assert spread.bandwidth_microseconds == pytest.approx(15e9 / 20e3)


def test_our_kernels_move_what_their_designs_say():
    def moved(collective, algorithm=None):
        """In buffers: over a link, and through memory."""
        ideal = {
            "domain": Domain(bandwidth=1, nvls_bandwidth=1),
            "warploom": Kernels(efficiency=1, switch_efficiency=1),
        }
        systems = (System(name="x", gpu=Gpu(memory_bandwidth=rate), **ideal) for rate in (1, 0.5))
        where = {"gpus": 8, "library": "warploom", "algorithm": algorithm}
        fast, slow = (predict(collective, 1000, system=each, **where).bandwidth_microseconds for each in systems)
        return pytest.approx((2 * fast - slow, slow - fast))

    assert moved("all_reduce", "one_shot") == (7, 17)
    assert moved("all_reduce", "two_shot") == (14 / 8, 4)
    assert moved("all_reduce", "nvls") == (9 / 8, 4)
    assert moved("all_reduce", "ring") == (21 / 8, 0)
    assert moved("reduce_scatter") == (7 / 8, 2)
    assert moved("all_to_all") == (7 / 8, 2)
    assert moved("all_gather") == (7 / 8, 2 / 8)


@pytest.mark.parametrize(("gpus", "piece"), [(2, 2**22), (8, 2**20)])
def test_one_shot_waits_between_the_pieces_that_its_mailboxes_hold(gpus, piece):
    one, two = (h100(size, gpus, library="warploom", algorithm="one_shot") for size in (piece, piece + 1))
    assert two.latency_microseconds - one.latency_microseconds == pytest.approx(SYSTEMS["h100-sxm"].warploom.barrier)


@pytest.mark.parametrize(
    ("algorithm", "gpus", "floor"), [("one_shot", 2, 2.9), ("two_shot", 2, 6.0), ("ring", 2, 8.7), ("ring", 8, 34)]
)
def test_our_kernels_are_no_faster_over_a_link_than_they_were_on_one_gpu(algorithm, gpus, floor):
    assert h100(16, gpus, library="warploom", algorithm=algorithm).microseconds >= floor


def test_nvls_takes_over_near_2_mib_on_8_gpus_and_ours_never_does_on_4():
    def order(gpus, library):
        return [each.algorithm for each in crossovers("all_reduce", system="h100", gpus=gpus, library=library)]

    assert order(8, "nccl") == ["ring", "nvls"]
    assert order(8, "warploom") == ["one_shot", "two_shot", "nvls"]
    assert order(4, "warploom") == ["one_shot", "two_shot"]
    for library in ("nccl", "warploom"):
        assert [h100(size, library=library).algorithm == "nvls" for size in ("1M", "3M")] == [False, True]


def test_ours_hand_over_to_nccl_across_nodes():
    found = h100("1M", 16, library="warploom")
    assert (found.library, found.microseconds) == ("nccl", h100("1M", 16).microseconds)
    assert "uses NCCL" in found.notes[0]


def test_losers_are_told_why():
    small, large = ({each[:2]: each.reason for each in h100(size).alternatives} for size in (8, "8G"))
    assert "on latency" in small["nvls", "simple"] and "on bandwidth" in large["ring", "simple"]
    assert "cannot run" in large["nvls_tree", "simple"]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({}, None),
        ({"gpus": 32}, None),
        ({"gpus": 1024}, "network goes above 32 GPUs"),
        ({"nbytes": "64G"}, "above 16 GiB"),
        ({"collective": "all_to_all"}, "no measurement of all_to_all"),
        ({"library": "warploom"}, "assumed"),
        ({"system": "h200-sxm"}, "assumed"),
        ({"gpus": 16, "network": Network(bandwidth=12)}, "assumed"),
        ({"algorithm": "halving_doubling"}, "no measurement backs halving_doubling"),
        ({"algorithm": "tree"}, "no measurement backs the tree_efficiency"),
        ({"algorithm": "ring", "protocol": "simple"}, None),
    ],
)
def test_an_extrapolation_says_so(change, note):
    found = predict(**{"collective": "all_reduce", "nbytes": "1M", "system": "h100-sxm", "gpus": 8} | change)
    assert found.extrapolated == bool(note)
    assert note in found.notes[0] if note else not found.notes


def test_one_gpu_exchanges_nothing():
    assert (h100("1G", 1).microseconds, h100("1G", 1).algorithm) == (0, "none")


def test_names_may_be_spelled_as_nccl_spells_them():
    spelled = predict(
        "AllReduce", "1m", system="H100", gpus=16, algorithm="NVLSTree", protocol="Simple", library="NCCL"
    )
    assert spelled == h100(2**20, 16, algorithm="nvls_tree")


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [("256MiB", 2**28), ("256M", 2**28), (" 256 mb ", 256e6), ("1e9", 1e9), (1e9, 1e9), ("1.5k", 1536), ("8 B", 8)],
)
def test_sizes_are_read_as_typed(typed, nbytes):
    assert parse_size(typed) == nbytes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({"nbytes": bad}, "size") for bad in ("lots", "1,5G", -1, 0, float("nan"), "1e99", None, True)),
        *(({"gpus": bad}, "gpus must be a whole number") for bad in (0, 2.5, "8", 10**12)),
        ({"collective": "gather"}, "collective must be one of"),
        ({"system": "h900"}, "unknown system 'h900'.*h100-sxm"),
        ({"network": "wifi"}, "unknown network 'wifi'.*ib-ndr"),
        ({"library": "mpi"}, "library must be one of"),
        ({"gpus": 17, "nodes": 2}, "17 GPUs need 3 nodes of 8"),
        ({"nodes": 9}, "nodes is 9"),
        ({"algorithm": "one_shot"}, "nccl's all_reduce must be one of"),
        ({"algorithm": "tree", "collective": "all_gather"}, "nccl's all_gather must be one of"),
        ({"algorithm": "nvls", "system": "a100-sxm"}, "no NVSwitch that can add"),
        ({"algorithm": "nvls", "protocol": "ll"}, "protocol of nvls"),
        ({"protocol": "ll128", "system": "pcie"}, "LL128 needs NVLink"),
        ({"protocol": "ll", "library": "warploom"}, "only NCCL has protocols"),
        ({"algorithm": "two_shot", "library": "warploom", "gpus": 16}, "up to 8 GPUs of one node"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        predict(**{"collective": "all_reduce", "nbytes": 8, "system": "h100-sxm", "gpus": 8} | change)


@pytest.mark.parametrize(
    ("card", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H200", "h200-sxm"),
        ("NVIDIA GH200 120GB", "gh200"),
        ("NVIDIA GB200", "gb200-nvl72"),
        ("A100-SXM4-40GB", "a100-sxm"),
        ("NVIDIA H100 PCIe", "pcie"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_card_finds_its_preset(card, preset):
    assert preset_for(card) == preset
