"""Breadth-first search of the machine's states. It finds a shortest trace, but only small protocols end in time."""

from typing import NamedTuple

from warploom.pipeline.checker.machine import Failure, Machine, State, Violation


class Search(NamedTuple):
    failure: Failure | None
    states: int
    cut_off: bool = False


def search(machine: Machine, limit: int, longest: int | None = None) -> Search:
    """Tries at most `limit` steps in all, on schedules of at most `longest` steps."""
    parents: dict[State, tuple[State, int] | None] = {machine.start: None}

    def path(state: State) -> list[int]:
        schedule = []
        while link := parents[state]:
            state, at = link
            schedule.append(at)
        return schedule[::-1]

    level, depth = [machine.start], 0
    while level:
        for state in level:
            if machine.is_stuck(state):
                return Search(Failure(Violation("stuck"), state, path(state)), len(parents))
        if depth == longest:
            break
        following = []
        for state in level:
            for at in machine.choices(state):
                if (limit := limit - 1) < 0:
                    return Search(None, len(parents), cut_off=True)
                try:
                    reached = machine.step(state, at)
                except Violation as violation:
                    return Search(Failure(violation, state, [*path(state), at]), len(parents))
                link = (state, at)
                if parents.setdefault(reached, link) is link:
                    following.append(reached)
        level, depth = following, depth + 1
    return Search(None, len(parents))
