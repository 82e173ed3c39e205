"""The order of the queue, and who need not look because someone ahead does."""

from __future__ import annotations

from collections.abc import Sequence

from ..claims.record import TICKET, Record


def waiting(records: Sequence[Record]) -> list[Record]:
    """Return the live tickets, first come first. The ranks of one job count once."""
    tickets = [record for record in records if record.kind == TICKET and record.alive]
    firsts: dict[str, Record] = {}
    for ticket in sorted(tickets, key=lambda ticket: (ticket.created, ticket.pid, ticket.token)):
        firsts.setdefault(ticket.job or ticket.token, ticket)
    return list(firsts.values())


def ahead_of(own: Record, records: Sequence[Record], now: float) -> list[Record]:
    """Return the tickets that came first and are not stopped. A rank has the place of its job's first."""
    running = waiting([record for record in records if not record.is_stopped(now)])
    of_my_job = [ticket for ticket in running if own.job and ticket.job == own.job]
    arrival = min((ticket.created, ticket.pid) for ticket in (own, *of_my_job))
    return [
        ticket for ticket in running if (ticket.created, ticket.pid) < arrival and ticket not in of_my_job
    ]


def is_no_harder(first: Record, second: Record) -> bool:
    """Say whether any devices that would serve the second ticket would serve the first."""
    return (
        first.size <= second.size
        and (first.allow_busy or not second.allow_busy)
        and (first.shared or not second.shared)
        and set(first.parents) == set(second.parents)
        and all(id_ in first.wants and first.wants[id_] <= needed for id_, needed in second.wants.items())
    )


def leaders_of(own: Record, ahead: Sequence[Record]) -> list[Record]:
    """Return the tickets that will be served before this one whatever happens, so that it can sleep."""
    return [ticket for ticket in ahead if is_no_harder(ticket, own) and not _may_wait_in_vain(ticket)]


def _may_wait_in_vain(ticket: Record) -> bool:
    """The first release, whose tickets lack `holds`, takes some usable devices for occupied: a desktop's."""
    return ticket.stuck and ticket.holds is None
