"""Pure: the best set among the GPUs that can be had."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from ..vendors.nvidia.nvml_worker import FAR, NVLINK, PCIE_SWITCH
from .verdicts import OCCUPIED, Verdict


def choose(verdicts: Sequence[Verdict], size: int, links: Mapping[tuple[int, int], int]) -> list[Verdict]:
    """Return `size` GPUs, or all for -1, in the order given. Too few gives an empty list.

    Sets compare by their GPUs' ranks, the number of models, the worst link, the close links to other
    free GPUs that they would break, the free memory, and last the order given.
    """
    usable = [verdict for verdict in verdicts if verdict.rank is not None]
    if size == -1:
        # A process that sees a MIG instance sees nothing else.
        whole = [verdict for verdict in usable if not verdict.gpu.is_instance]
        return whole or choose(usable, 1, links)
    if len(usable) < size:
        return []
    everyone = range(len(usable))
    distance = [[_distance(a, b, links) for b in usable] for a in usable]
    ranks = [verdict.rank or () for verdict in usable]
    spare = [position for position in everyone if ranks[position][0] < OCCUPIED]

    def cost(chosen: list[int]) -> tuple[object, ...]:
        left = [position for position in spare if position not in chosen]
        broken = [distance[a][b] for a in chosen for b in left]
        free = [usable[position].free for position in chosen]
        return broken.count(NVLINK), broken.count(PCIE_SWITCH), -min(free), -sum(free), sorted(chosen)

    def spread(chosen: list[int]) -> tuple[int, int]:
        models = len({usable[position].gpu.name for position in chosen})
        return models, max((distance[a][b] for a, b in combinations(chosen, 2)), default=NVLINK)

    last_rank = sorted(ranks)[size - 1]
    certain = [position for position in everyone if ranks[position] < last_rank]
    # Trying every set of 8 in 16 is slow, so GPUs that differ only in free memory go in one group.
    groups: list[list[int]] = []
    for position in sorted(everyone, key=lambda position: -usable[position].free):
        if ranks[position] != last_rank:
            continue
        for group in groups:
            twin = group[0]
            if usable[twin].gpu.name == usable[position].gpu.name and all(
                distance[twin][other] == distance[position][other]
                for other in everyone
                if other not in (twin, position)
            ):
                group.append(position)
                break
        else:
            groups.append([position])
    sets = [certain + rest for rest in _draws(groups, size - len(certain))]
    spreads = [spread(chosen) for chosen in sets]
    tightest = min(spreads)
    best = min((chosen for chosen, found in zip(sets, spreads, strict=True) if found == tightest), key=cost)
    return [usable[position] for position in sorted(best)]


def _distance(a: Verdict, b: Verdict, links: Mapping[tuple[int, int], int]) -> int:
    first, second = a.gpu.nvml_index, b.gpu.nvml_index
    if first is None or second is None:
        return FAR
    return links.get((min(first, second), max(first, second)), FAR)


def _draws(groups: list[list[int]], size: int) -> Iterator[list[int]]:
    """Yield every way to take `size` items from the fronts of the groups."""
    if not size:
        yield []
        return
    later = sum(map(len, groups[1:]))
    for taken in range(max(0, size - later), min(size, len(groups[0])) + 1):
        for rest in _draws(groups[1:], size - taken):
            yield groups[0][:taken] + rest
