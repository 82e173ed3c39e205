"""Readings that the simulated driver cannot produce, given straight to the judge."""

import pytest

from anydevice.utilities.policy import occupancy
from anydevice.utilities.policy.occupancy import BUSY, IDLE, LIGHT, judge_use
from anydevice.utilities.units import GIB, MIB
from anydevice.utilities.vendors.device import Gpu, GpuProcess

ME = 42


def card(used, load=0, processes=(), **fields):
    return Gpu(
        total=16 * GIB, used=used, load=load, processes=[GpuProcess(*each) for each in processes], **fields
    )


@pytest.mark.parametrize(
    ("gpu", "level"),
    [
        (card(GIB), LIGHT),
        (card(GIB + 1), BUSY),
        (card(500 * MIB, 29), LIGHT),
        (card(500 * MIB, 30), BUSY),
        (card(0, 100), IDLE),
        (card(504 * MIB, 90, [(1, 4 * MIB, True), (2, 500 * MIB, False)]), BUSY),
        (card(3 * GIB, 90, [(1, 3 * GIB, True)]), IDLE),
        (card(5 * GIB, 0, [(1, 3 * GIB, True), (2, 2 * GIB, False)]), BUSY),
        (card(15 * GIB, 90, [(1, 15 * GIB, True)]), BUSY),
        (card(4 * GIB, 90, [(1, None, True)]), IDLE),
        (card(6 * GIB, 0, [(1, None, True)]), BUSY),
        (card(3 * GIB, 90, display=True), IDLE),
        (card(None, 0, [(1, 2 * GIB, False)], unified=True), BUSY),
        (card(None, 80, unified=True), BUSY),
        (card(None, None, unified=True), IDLE),
    ],
)
def test_levels(gpu, level):
    assert judge_use(gpu, None, ME).level == level


def test_wsl_allows_an_unseen_display_a_quarter(monkeypatch):
    monkeypatch.setattr(occupancy, "is_wsl", lambda: True)
    assert [judge_use(card(used * GIB, 50), None, ME).level for used in (3, 6)] == [IDLE, BUSY]


def test_an_equal_pid_alone_is_not_the_caller():
    gpu = card(7 * GIB, 90, [(ME, 7 * GIB, False)])
    assert judge_use(gpu, None, ME).level == BUSY
    assert judge_use(gpu, GIB, ME).level == IDLE


def test_in_a_container_the_callers_share_is_estimated():
    gpu = card(7 * GIB, 90, [(5_000_000, 7 * GIB, False)])
    assert judge_use(gpu, 7 * GIB, ME).level == IDLE
    assert judge_use(gpu, 2 * GIB, ME).level == BUSY
