"""A planned pipeline as C++ types, built from those of include/pipeline.cuh."""

from warploom.pipeline.plan import PipelinePlan


def _roles(plan: PipelinePlan) -> list[str]:
    lines, first = [], 0
    for role in plan.pipeline.roles:
        grows = int(role.registers > plan.launch_registers)
        lines.append(f"using {role.name} = Role<{first}, {role.warps}, {role.teams}, {role.registers}, {grows}>;")
        first += role.warps
    return lines


def emit(plan: PipelinePlan) -> str:
    ring = plan.pipeline.ring
    barriers = {name: f"Barriers<{b.offset}, {b.copies}, {b.arrivals}>" for name, b in plan.barriers.items()}
    sizes = {"OFFSET": 0, "STAGES": plan.stages, "SLOT_BYTES": plan.slot_bytes, "COPIED_BYTES": plan.copied_bytes}
    peers = dict.fromkeys(f"int {barrier.peers}" for barrier in plan.barriers.values() if barrier.peers)
    lines = [
        '#include "include/pipeline.cuh"',
        f"constexpr int THREADS = {plan.threads}, BLOCKS_PER_SM = {plan.pipeline.blocks_per_sm};",
        *_roles(plan),
        *(f"constexpr u32 {name} = {offset};" for name, offset in plan.offsets.items()),
        *(f"using {signal.name} = {barriers[signal.name]};" for signal in plan.pipeline.signals),
        f"struct {ring.name}Shape {{",
        *(f"  static constexpr u32 {name} = {value};" for name, value in (sizes | plan.slot_offsets).items()),
        *(f"  using {name} = {barriers[name]};" for name in ("Full", "Empty")),
        "};",
        f"using {ring.name} = Ring<{ring.name}Shape>;",
        f"INLINE void init_barriers({', '.join(peers)}) {{",
        *(f"  {barriers[name]}::init({barrier.peers or 1});" for name, barrier in plan.barriers.items()),
        "  publish_barriers();",
        "}",
    ]
    return "\n".join(lines)
