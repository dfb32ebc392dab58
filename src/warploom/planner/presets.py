"""The systems and networks that are known by name. `benchmarks/planner_accuracy.py --presets` refits them."""

import re
from dataclasses import replace
from typing import Any, TypeVar

from warploom.planner.systems import Domain, Evidence, Gpu, Network, System

_Part = TypeVar("_Part", Domain, Network)
_SUMS, _ALL = ("all_reduce",), ("all_gather", "all_reduce", "reduce_scatter")
_ALPS = "boeschf/nccl-benchmark-on-alps-2025"
_NVL72 = "coreweave/nccl-tests, oracle-quickstart/oci-hpc-oke"
_LINE_SHARE = 0.93  # of a NIC's line rate, as both NDR and Slingshot reach


def _fitted(assumed: _Part, repositories: str, measured: tuple[Any, Any, Any], **constants: Any) -> _Part:
    collectives, gpus, sizes = measured
    source = f"nccl-tests logs on GitHub, in {repositories}"
    evidence = Evidence(source=source, constants=tuple(constants), collectives=collectives, gpus=gpus, bytes=sizes)
    return replace(assumed, evidence=evidence, **constants)


# fmt: off
_A100 = _fitted(
    Domain(), "aistabci/abci2.0benchmark, microsoft/superbenchmark", (_ALL, (4, 8), (4, 2**33)),
    bandwidth=238.2, ll_efficiency=0.1978, ll128_efficiency=0.3372, ll_base=7.399, ll128_base=28.89, simple_base=65.53,
    ll_hop=0.7447, ll128_hop=0.7397, simple_hop=2.057, ll_fill=109.7, ll128_fill=13.8, simple_fill=3.317,
    ring_drain=0.1173, ring_skip=0.1257,
)
_H100 = _fitted(
    Domain(), "NVIDIA/dgxc-benchmarking, waynehacking8/nccl-collectives-bench, xxrjun/nccl-tests-cluster",
    (_ALL, (2, 8), (8, 2**34)),
    bandwidth=385.5, ll_efficiency=0.4901, ll128_efficiency=0.9316, ll_base=6.561, ll128_base=17.76, ll_hop=0.6777,
    ll128_hop=0.8984, simple_hop=3.19, ll_fill=2.485, ll128_fill=1.116, simple_fill=9.897, ring_drain=0.2123,
    ring_skip=0.3467, nvls_bandwidth=318.5, nvls_base=25.73, nvls_fill=13.35,
)
_GH200 = _fitted(
    Domain(fabric="nvlink", gpus_per_node=4), _ALPS, (_SUMS, (4, 4), (8, 2**32)),
    bandwidth=352.9, ll128_efficiency=0.6827, ll_base=5.034, ll128_base=5.026, simple_base=6.389, ll_hop=0.6227,
    ll128_hop=0.6888, simple_hop=2.027, ll128_fill=1.593, simple_fill=1.692, ring_skip=0.334,
)
_GB200 = _fitted(
    Domain(gpus_per_node=4, nodes=18, bandwidth=722), _NVL72, (_SUMS, (8, 72), (8, 2**35)),
    ll_efficiency=0.3766, ll128_efficiency=0.6745, ll_base=9.187, ll128_base=10.52, ll_hop=1.237, ll128_hop=1.236,
    ll_fill=24.95, ll128_fill=2.5, ring_skip=0.3428, nvls_bandwidth=570.1, nvls_base=47.97, nvls_fill=26.1,
    nvls_slowdown=0.01869,
)
_HDR = _fitted(
    Network(name="ib-hdr", bandwidth=25 * _LINE_SHARE), "NVIDIA/deepops, coreweave/nccl-tests",
    (_SUMS, (16, 16), (8, 2**32)),  # on 128 GPUs too, but only up to 16 KiB
    ll_efficiency=0.1152, tree_efficiency=0.5453, entry=12.31, ll_hop=3.469, ll128_hop=11.96, simple_hop=11.93,
    ll_fill=60.41, ll128_fill=54.28, simple_fill=3.551, ll_step=1.383, ll128_step=1.486, simple_step=21.88,
)
_NDR = _fitted(
    Network(name="ib-ndr"), "NVIDIA/nccl-tests (issue 309)", (_SUMS, (16, 32), (8, 2**34)),
    bandwidth=46.57, ll_efficiency=0.2947, ll128_efficiency=0.674, tree_efficiency=1.0, nvls_efficiency=0.916,
    entry=0.8282, ll_hop=4.465, ll128_hop=4.459, simple_hop=18.9, ll_fill=48.94, ll128_fill=32.57, simple_fill=11.92,
    ll_step=1.736, ll128_step=4.859, simple_step=22.23,
)
_EFA = _fitted(
    Network(name="efa", bandwidth=50 * _LINE_SHARE),
    "aws-samples/awsome-distributed-training, KeitaW/p5-nccl-test-2024-07-19", (_SUMS, (16, 16), (8, 2**34)),
    ll_efficiency=0.07645, ll128_efficiency=0.3523, tree_efficiency=0.722, nvls_efficiency=0.9485, entry=1.079,
    ll_hop=24.01, ll128_hop=31.35, simple_hop=90.15, ll_fill=176.2, ll128_fill=13.79, simple_fill=26.62, ll_step=1.674,
    ll128_step=3.457, simple_step=16.18,
)
_SLINGSHOT = _fitted(
    Network(name="slingshot"), _ALPS, (_SUMS, (8, 1024), (8, 2**32)),
    bandwidth=23.29, ll_efficiency=0.01896, ll128_efficiency=0.5723, tree_efficiency=1.0, entry=0.4031, ll_hop=5.05,
    ll128_hop=54.54, simple_hop=54.22, ll_fill=67.09, ll128_fill=5.951, simple_fill=124.7, ll_step=1.074,
    ll128_step=2.92, simple_step=33.23,
)
_RACKS = _fitted(
    Network(name="nvl72-scale-out", bandwidth=50 * _LINE_SHARE), _NVL72, (_SUMS, (128, 1440), (8, 2**35)),
    domain_bandwidth=705.9, ll_efficiency=0.1301, ll128_efficiency=0.53, tree_efficiency=0.3991, entry=1.069,
    ll_hop=12.39, ll128_hop=36.17, simple_hop=103.0, ll_fill=24.46, ll128_fill=30.52, simple_fill=41.07,
    ll128_step=4.194, simple_step=25.84,
)
# fmt: on

# No public log is of NCCL's usual kernels on these, so they are assumed to be like their siblings.
_H200 = replace(_H100, evidence=None)
_B200 = replace(_GB200, gpus_per_node=8, nodes=1, evidence=None)
_PCIE = Domain(fabric="pcie", bandwidth=20, ll_hop=1.0, ll128_hop=2.5, simple_hop=5.7)

NETWORKS = {network.name: network for network in (_HDR, _NDR, _EFA, _SLINGSHOT, _RACKS)}
SYSTEMS = {
    name: System(
        name=name, gpu=Gpu(memory_gb=memory, memory_bandwidth=rate, tflops=tflops), domain=domain, network=network
    )
    for name, memory, rate, tflops, domain, network in (
        ("a100-sxm", 80, 2039, 312, _A100, _HDR),
        ("h100-sxm", 80, 3350, 989, _H100, _NDR),
        ("h200-sxm", 141, 4800, 989, _H200, _NDR),
        ("gh200", 96, 4000, 989, _GH200, _SLINGSHOT),
        ("b200-sxm", 180, 7700, 2250, _B200, _NDR),
        ("gb200-nvl72", 186, 8000, 2500, _GB200, _RACKS),
        ("pcie", 80, 2000, 756, _PCIE, _NDR),  # with an H100 PCIe's data sheet
    )
}
ALIASES = {name.split("-")[0]: name for name in SYSTEMS}


def preset_for(gpu_name: str) -> str | None:
    """The preset for a GPU, named as the driver names it."""
    words = re.split(r"[\s-]+", gpu_name.lower())
    card = next((ALIASES[word] for word in words if word in ALIASES), None)
    return "pcie" if card and ("pcie" in words or "nvl" in words) else card
