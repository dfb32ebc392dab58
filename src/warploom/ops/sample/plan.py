"""The launch of the sampling kernel."""

from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.layout import VECTOR, Layout
from warploom.runtime.plan import Constants, Launch, Plan, assemble

THREADS, ROW_BLOCKS = 256, 8  # small enough that the clusters of 64 rows are on the GPU at once


def plan_sample(logits: Layout, choices: Layout, seen: Layout, out: Layout) -> Plan:
    constants: Constants = {"Element": logits.dtype, "THREADS": THREADS, "ROW_BLOCKS": ROW_BLOCKS}
    arguments = Record(
        "Arguments",
        logits=view("LogitsView", logits, vector=VECTOR, general=True),
        choices=Address.of(choices),
        seen=Address.of(seen),
        out=Address.of(out),
        width=logits.shape[-1],
    )
    kernel, packed = assemble("sample_rows", "ops/sample/kernel.cuh", constants, arguments)
    return Plan((Launch(kernel, packed, clusters=logits.rows, threads=THREADS, cluster_blocks=ROW_BLOCKS),))
