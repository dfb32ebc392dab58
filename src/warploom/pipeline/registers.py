"""Which warps each role gets, and how the roles divide an SM's registers."""

from typing import NamedTuple

from warploom.pipeline.declare import GROUP_WARPS, Role
from warploom.runtime.arch import SM90
from warploom.runtime.integers import round_up

LANES = 32
MAX_WARPS = 32  # of a block
SETMAXNREG_STEP, SETMAXNREG_MIN, SETMAXNREG_MAX = 8, 24, 256


class WarpRange(NamedTuple):
    first: int
    size: int  # with the roles beside it and, where registers are divided unevenly, the rest of a warpgroup
    registers: int  # a thread's


def _round_down(registers: int) -> int:
    return min(SETMAXNREG_MAX, registers // SETMAXNREG_STEP * SETMAXNREG_STEP)


def _reallocate(warps: dict[Role, int], at_launch: int) -> dict[Role, int]:
    """Roles that need no more than they have at launch get what they need, and the others split the rest."""
    registers = {role: max(SETMAXNREG_MIN, round_up(role.registers, SETMAXNREG_STEP)) for role in warps}
    spare = sum(warps[role] * (at_launch - registers[role]) for role in warps)
    if spare < 0:
        needs = ", ".join(f"{role.name} {warps[role] * LANES} threads x {registers[role]}" for role in warps)
        total = sum(warps.values()) * at_launch * LANES
        raise ValueError(f"the roles need {total - spare * LANES} registers ({needs}), but a block has {total}")
    heavy = [role for role in warps if registers[role] > at_launch]
    heavy_warps = sum(warps[role] for role in heavy)
    return registers | {role: _round_down(registers[role] + spare // heavy_warps) for role in heavy}


class Warps:
    """Roles of whole warpgroups come first, since wgmma needs them aligned."""

    def __init__(self, roles: list[Role], blocks_per_sm: int) -> None:
        self.blocks_per_sm = blocks_per_sm
        guests = {host: [role for role in roles if role.beside == host] for host in roles if not host.beside}
        needed = {host: host.warps + sum(guest.warps for guest in others) for host, others in guests.items()}
        hosts = sorted(guests, key=lambda role: role.warps % GROUP_WARPS != 0 or needed[role] % GROUP_WARPS != 0)
        uneven = max(role.registers for role in hosts) > self._even_split(sum(needed.values()))
        warps = {host: round_up(needed[host], GROUP_WARPS if uneven else 1) for host in hosts}
        total, most = sum(warps.values()), min(MAX_WARPS, SM90.sm_warps // blocks_per_sm)
        if total > most:
            raise ValueError(f"the roles take {total} warps, but with {blocks_per_sm} to an SM a block holds {most}")
        self.threads, self.registers_at_launch = total * LANES, self._even_split(total)
        registers = _reallocate(warps, self.registers_at_launch) if uneven else {}
        self.of: dict[Role, WarpRange] = {}
        for index, host in enumerate(hosts):
            first = sum(warps[earlier] for earlier in hosts[:index])
            for role in host, *guests[host]:
                size = warps.get(role, role.warps)
                self.of[role] = WarpRange(first, size, registers.get(host, self.registers_at_launch))
                first += role.warps

    def _even_split(self, warps: int) -> int:
        """Each quarter of an SM has its own registers, so warps count in fours."""
        return _round_down(SM90.sm_registers // (LANES * round_up(warps * self.blocks_per_sm, GROUP_WARPS)))
