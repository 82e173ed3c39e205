"""Pure: who is ahead, and which GPUs are kept for them."""

from __future__ import annotations

from collections.abc import Sequence, Set

from ..claims.record import TICKET, Record


def waiting(records: Sequence[Record]) -> list[Record]:
    """Return the live tickets, first come first. The ranks of one job count once."""
    tickets = [record for record in records if record.kind == TICKET and record.alive]
    firsts: dict[str, Record] = {}
    for ticket in sorted(tickets, key=lambda ticket: (ticket.created, ticket.pid, ticket.token)):
        firsts.setdefault(ticket.job or ticket.token, ticket)
    return list(firsts.values())


def ahead_of(mine: Record, records: Sequence[Record], now: float) -> list[Record]:
    """Return the tickets that came first and are not stopped."""
    running = waiting([record for record in records if not record.is_stopped(now)])
    own = [ticket.created for ticket in running if mine.job and ticket.job == mine.job]
    place = min([mine.created, *own]), mine.pid
    return [
        ticket
        for ticket in running
        if (ticket.created, ticket.pid) < place and not (mine.job and ticket.job == mine.job)
    ]


def is_no_harder(first: Record, second: Record) -> bool:
    """Say whether any GPUs that would serve the second ticket would serve the first."""
    return (
        first.size <= second.size
        and first.allow_busy >= second.allow_busy
        and first.shared >= second.shared
        and set(first.parents) == set(second.parents)
        and all(first.wants.get(uuid, needed + 1) <= needed for uuid, needed in second.wants.items())
    )


def kept_for_others(ahead: Sequence[Record], free: Sequence[str], held: Set[str]) -> dict[str, Record]:
    """Serve the earlier tickets on paper, and return the GPUs that this takes, each with its ticket.

    `free` GPUs are usable and unclaimed. `held` ones are the caller's: a ticket that needs them waits
    for the caller, so the caller must not wait for it.
    """
    stuck = [ticket for ticket in ahead if ticket.stuck]
    kept: dict[str, Record] = {}
    for ticket in ahead:
        if len(ticket.wants.keys() - held) < ticket.size or any(
            is_no_harder(other, ticket) for other in stuck
        ):
            continue
        at_hand = [uuid for uuid in free if uuid in ticket.wants and uuid not in kept]
        for uuid in at_hand[: ticket.size] if len(at_hand) >= ticket.size else ticket.wants:
            kept.setdefault(uuid, ticket)
    return kept
