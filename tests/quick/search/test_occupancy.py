import pytest
from devices import device

from anydevice.utilities.policy.occupancy import Level, OwnContext, judge_use
from anydevice.utilities.units import GIB, MIB
from anydevice.utilities.vendors.card_reader import with_doubts
from anydevice.utilities.vendors.device import DeviceProcess

IDLE, LIGHT, BUSY, LOCKED = Level
ME = 42


def job(memory, pid=1):
    return DeviceProcess(pid, memory)


def drawing(memory, computes=False):
    return DeviceProcess(2, memory, draws=True, computes=computes)


def card(used, load=0, *processes, **fields):
    return device(total=16 * GIB, used=used, load=load, processes=processes, **fields)


@pytest.mark.parametrize(
    ("device", "level"),
    [
        (card(GIB), LIGHT),
        (card(GIB + 1), BUSY),
        (card(500 * MIB, 29), LIGHT),
        (card(500 * MIB, 30), BUSY),
        (card(0, 100), IDLE),
        (card(500 * MIB, exclusive=True), LOCKED),
        (card(0, exclusive=True), IDLE),
        # A headless X server is no desktop, so unlisted memory beside it is a job in a container.
        (card(2 * GIB, 0, drawing(22 * MIB)), BUSY),
        (card(3 * GIB, 90, drawing(3 * GIB)), IDLE),
        (card(4 * GIB, 90, drawing(400 * MIB)), IDLE),
        (card(5 * GIB, 0, drawing(3 * GIB), job(2 * GIB)), BUSY),
        (card(2 * GIB, 90, drawing(None), job(None)), BUSY),
        (card(15 * GIB, 90, drawing(15 * GIB)), BUSY),
        (card(4 * GIB, 90, drawing(None, computes=True)), IDLE),
        (card(6 * GIB, 0, drawing(None)), BUSY),
        (card(GIB, 0, drawing(GIB, computes=True)), IDLE),
        (card(2 * GIB, 0, drawing(2 * GIB, computes=True)), BUSY),
        (card(3 * GIB, 90, display=True), IDLE),
        (card(None, 0, job(2 * GIB), unified=True), BUSY),
        (card(None, 80, unified=True), BUSY),
        (card(None, None, unified=True), IDLE),
        (card(9 * GIB, 0, holds_cache=True), IDLE),
        (card(9 * GIB, 80, holds_cache=True), BUSY),
        (card(9 * GIB, 0, job(500 * MIB), holds_cache=True), LIGHT),
        (card(9 * GIB, 0, job(2 * GIB), holds_cache=True), BUSY),
    ],
)
def test_levels(device, level):
    assert judge_use(device).level == level


def test_an_equal_pid_alone_is_not_the_caller():
    device = card(7 * GIB, 90, job(7 * GIB, ME))
    assert judge_use(device).level == BUSY
    assert judge_use(device, OwnContext(ME, None)).level == IDLE


def test_in_a_container_the_callers_share_is_estimated():
    device = card(7 * GIB, 90, job(7 * GIB, 5_000_000))
    assert judge_use(device, OwnContext(ME, 6600 * MIB)).level == IDLE
    assert judge_use(device, OwnContext(ME, GIB)).level == BUSY


@pytest.mark.parametrize(("used", "level"), [(700 * MIB, BUSY), (4 * MIB, IDLE)])
def test_memory_in_use_occupies_a_gpu_whose_load_and_processes_are_both_unknown(used, level):
    report = {"answers": {}, "errors": dict.fromkeys(("load", "processes"), ("Unknown Error", 999))}
    assert judge_use(with_doubts(card(used, None), report)).level is level
