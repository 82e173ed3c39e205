"""Of the devices that a caller may have, which set is best?"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from itertools import combinations
from typing import NamedTuple

from ..vendors.device import Device, Link
from .occupancy import Level
from .request import ALL, Request
from .safety import is_crowded
from .situation import Situation

# Every set is weighed while their number times their size is below this, as it is for up to 12 devices.
_EXACT_WORK = 6000


class Tier(IntEnum):
    """The best first."""

    AGAIN = auto()  # The caller's model is there already.
    INHERITED = auto()  # It is claimed for the caller anyway.
    PACKED = auto()  # Budgets fill a shared device before they take an empty one.
    FRESH = auto()
    LIGHTLY_USED = auto()  # Or just handed to a job that may be starting.
    REPAIR = auto()
    OWN_IDLE = auto()  # A launcher that searches in a loop gets fresh devices while there are any.
    CROWDED = auto()
    WEAK = auto()


class Preference(NamedTuple):
    """Lower is better."""

    tier: Tier
    within: tuple[float, ...] = ()


def preference_of(situation: Situation, request: Request) -> Preference:
    """The first rule that applies decides."""
    crowded, handed_out, use = is_crowded(situation), situation.handed_out, situation.use
    wants_again = situation.is_at_work or (request.for_trainer and situation.own)
    if (wants_again or situation.is_job_choice) and not crowded:
        return Preference(Tier.AGAIN, (not use.own,))
    if situation.is_weak or crowded:
        tier = Tier.WEAK if situation.is_weak else Tier.CROWDED
        return Preference(tier, (crowded, len(situation.leases)))
    if situation.own:
        return Preference(Tier.OWN_IDLE, (max(claim.created for claim in situation.own),))
    if situation.parents:
        return Preference(Tier.INHERITED, (not situation.reservations, handed_out, use.level))
    if situation.device.health.repair:
        return Preference(Tier.REPAIR, (handed_out,))
    if situation.reservations:
        return Preference(Tier.PACKED)
    is_lightly_used = handed_out or use.level is Level.LIGHT
    return Preference(Tier.LIGHTLY_USED, (handed_out,)) if is_lightly_used else Preference(Tier.FRESH)


class Candidate(NamedTuple):
    device: Device
    preference: Preference
    free: int


def choose(candidates: Sequence[Candidate], size: int, links: Mapping[frozenset[str], Link]) -> list[Device]:
    """Return `size` devices, or all, in the order given. Too few gives an empty list.

    Sets compare by their devices' preferences, the number of models, the worst link, the close links to
    other free devices that they would break, the free memory, and last the order given.
    """
    if size == ALL:
        together = [candidate.device for candidate in candidates if not candidate.device.alone]
        return together or choose(candidates, 1, links)
    if len(candidates) < size:
        return []
    graph = _Graph(candidates, links)
    cutoff = sorted(candidate.preference for candidate in candidates)[size - 1]
    certain = [index for index, each in enumerate(candidates) if each.preference < cutoff]
    tied = [index for index, each in enumerate(candidates) if each.preference == cutoff]
    wanted = size - len(certain)
    completions: list[Sequence[int]]
    if math.comb(len(tied), wanted) * size <= _EXACT_WORK:
        completions = list(combinations(tied, wanted))
    else:
        emptiest = sorted(tied, key=lambda index: -candidates[index].free)
        completions = [emptiest[:wanted], *(graph.nearest(seed, tied)[:wanted] for seed in (*certain, *tied))]
    best = min(({*certain, *rest} for rest in completions), key=graph.cost)
    return [candidates[index].device for index in sorted(best)]


class _Graph:
    """The candidates, by their index in the list, and the links between them."""

    def __init__(self, candidates: Sequence[Candidate], links: Mapping[frozenset[str], Link]) -> None:
        ids = [candidate.device.id for candidate in candidates]
        self._names = [candidate.device.name for candidate in candidates]
        self._free = [candidate.free for candidate in candidates]
        self._spare = {index for index, each in enumerate(candidates) if each.preference.tier < Tier.CROWDED}
        self._link = [[links.get(frozenset((a, b)), Link.FAR) for b in ids] for a in ids]
        self._close = [  # For each kind of close link, each device's partners.
            [{b for b, found in enumerate(row) if found is link} for row in self._link]
            for link in (Link.DIRECT, Link.PCIE_SWITCH)
        ]
        # A walk that always goes on to the closest device not yet visited.
        walk, unvisited = [0], list(range(1, len(ids)))
        while unvisited:
            walk.append(min(unvisited, key=self._link[walk[-1]].__getitem__))
            unvisited.remove(walk[-1])
        self._tour = {index: step for step, index in enumerate(walk)}

    def cost(self, chosen: set[int]) -> tuple[object, ...]:
        left, free = self._spare - chosen, [self._free[index] for index in chosen]
        worst = max((self._link[a][b] for a, b in combinations(chosen, 2)), default=Link.DIRECT)
        broken = [sum(len(partners[a] & left) for a in chosen) for partners in self._close]
        models = len({self._names[index] for index in chosen})
        return models, worst, broken, -min(free), -sum(free), sorted(chosen)

    def nearest(self, seed: int, indices: Sequence[int]) -> list[int]:
        """Order devices around one. Equally far ones follow the tour, which keeps close pairs together."""

        def remoteness(index: int) -> tuple[bool, bool, Link, int]:
            steps = (self._tour[index] - self._tour[seed]) % len(self._tour)
            return index != seed, self._names[index] != self._names[seed], self._link[seed][index], steps

        return sorted(indices, key=remoteness)
