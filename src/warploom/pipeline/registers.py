"""Which warps each role gets, and how the roles divide an SM's registers."""

from typing import NamedTuple

from warploom.pipeline.declare import GROUP_WARPS, Role
from warploom.runtime.integers import round_up

LANES = 32
MAX_WARPS, SM_WARPS = 32, 64
SM_REGISTERS = 64 * 1024
STEP, FEWEST, MOST = 8, 24, 256  # setmaxnreg's


class Seat(NamedTuple):
    first_warp: int
    warps: int  # with the roles beside it and, where registers are divided unevenly, the rest of a warpgroup
    registers: int  # a thread's


def even_share(warps: int, blocks_per_sm: int) -> int:
    """What every thread starts with. Each quarter of an SM has its own registers, so warps count in fours."""
    return min(MOST, SM_REGISTERS // (LANES * round_up(warps * blocks_per_sm, GROUP_WARPS)) // STEP * STEP)


def _divide(roles: list[Role], warps: dict[Role, int], each: int) -> dict[Role, int]:
    """Roles that need no more than `each` get what they need, and the others share out the rest."""
    registers = {role: max(FEWEST, round_up(role.registers, STEP)) for role in roles}
    spare = sum(warps[role] * (each - registers[role]) for role in roles)
    if spare < 0:
        needs = ", ".join(f"{role.name} {warps[role] * LANES} threads x {registers[role]}" for role in roles)
        total = sum(warps.values()) * each * LANES
        raise ValueError(f"the roles need {total - spare * LANES} registers ({needs}), but a block has {total}")
    hungry = [role for role in roles if registers[role] > each]
    extra = spare // sum(warps[role] for role in hungry) // STEP * STEP
    return registers | {role: min(MOST, registers[role] + extra) for role in hungry}


def seat_roles(roles: list[Role], blocks_per_sm: int) -> dict[Role, Seat]:
    """Roles of whole warpgroups come first, since wgmma needs them aligned."""
    guests = {host: [role for role in roles if role.beside == host] for host in roles if not host.beside}
    warps = {host: host.warps + sum(guest.warps for guest in others) for host, others in guests.items()}
    roles = sorted(guests, key=lambda role: role.warps % GROUP_WARPS != 0 or warps[role] % GROUP_WARPS != 0)
    uneven = max(role.registers for role in roles) > even_share(sum(warps.values()), blocks_per_sm)
    if uneven:
        warps = {role: round_up(warps[role], GROUP_WARPS) for role in roles}
    total, most = sum(warps.values()), min(MAX_WARPS, SM_WARPS // blocks_per_sm)
    if total > most:
        raise ValueError(f"the roles take {total} warps, but with {blocks_per_sm} to an SM a block holds {most}")
    each = even_share(total, blocks_per_sm)
    registers = _divide(roles, warps, each) if uneven else dict.fromkeys(roles, each)
    seats = {}
    for index, host in enumerate(roles):
        first = sum(map(warps.__getitem__, roles[:index]))
        seats[host] = Seat(first, warps[host], registers[host])
        for before, guest in enumerate(guests[host]):
            taken = sum(role.warps for role in (host, *guests[host][:before]))
            seats[guest] = Seat(first + taken, guest.warps, registers[host])
    return seats
