"""Run the manual's examples, and check what they print."""

import manual
import pytest
from machine import ROOT

SESSIONS = [
    manual.as_parameter(session, f"{page.relative_to(ROOT)}-{number}")
    for page in manual.PAGES
    for number, session in enumerate(manual.sessions(page))
]


@pytest.mark.parametrize("session", SESSIONS)
def test_examples_print_what_the_page_shows(machine, session):
    manual.check(session, manual.boot(machine, session.machine))


def test_a_failure_before_a_pipe_counts_and_shows_the_log_that_the_page_hides(machine):
    step = manual.Step("sh -c 'echo cause $((6 * 7)) >&2; exit 1' 2> log | sort", shown="")
    with pytest.raises(AssertionError, match=r"(?s)with status 1.*log has:\s+cause 42"):
        manual.check(manual.Session("cpu", [step]), manual.boot(machine, "cpu"))
