from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from anydevice.utilities.policy.selection import choose
from anydevice.utilities.policy.verdicts import FRESH, OCCUPIED, REPAIR, STIRRED, Verdict
from anydevice.utilities.vendors.device import Gpu


@st.composite
def machines(draw):
    count = draw(st.integers(1, 8))
    ranks = st.sampled_from([None, (FRESH,), (FRESH,), (FRESH,), (STIRRED, 0), (REPAIR, 0), (OCCUPIED, 0)])
    verdicts = [
        Verdict(
            Gpu(f"GPU-{index}", index, draw(st.sampled_from("AAB"))),
            "",
            rank=draw(ranks),
            free=draw(st.integers(1, 3)),
        )
        for index in range(count)
    ]
    pairs = list(combinations(range(count), 2))
    tree = {(a, b): min((a ^ b).bit_length(), 3) - draw(st.just(1)) for a, b in pairs}
    tangle = st.fixed_dictionaries({pair: st.integers(0, 3) for pair in pairs})
    return (
        verdicts,
        draw(st.sampled_from([tree, dict.fromkeys(pairs, 0)]) | tangle),
        draw(st.integers(1, count)),
    )


def by_brute_force(verdicts, links, size):
    usable = [index for index, verdict in enumerate(verdicts) if verdict.rank]

    def cost(chosen):
        left = [index for index in usable if index not in chosen and verdicts[index].rank[0] != OCCUPIED]
        broken = [links[min(a, b), max(a, b)] for a in chosen for b in left]
        free = [verdicts[index].free for index in chosen]
        return (
            sorted(verdicts[index].rank for index in chosen),
            len({verdicts[index].gpu.name for index in chosen}),
            max((links[pair] for pair in combinations(chosen, 2)), default=0),
            (broken.count(0), broken.count(1)),
            (-min(free), -sum(free)),
            chosen,
        )

    return list(min(combinations(usable, size), key=cost, default=()))


@settings(max_examples=600)
@given(machines())
def test_the_choice_is_the_best_of_all_sets(machine):
    verdicts, links, size = machine
    chosen = [verdict.gpu.nvml_index for verdict in choose(verdicts, size, links)]
    assert chosen == by_brute_force(verdicts, links, size)
