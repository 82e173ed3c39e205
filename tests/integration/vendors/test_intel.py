"""What is particular to Intel's GPUs, on the simulated driver. See also the contract suite."""

import sys

import pytest
from intel.simulator import gpu_id
from machine import JOB, until

MIB = 2**20
MASK, SELECTOR, HIERARCHY = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "ZE_FLAT_DEVICE_HIERARCHY"
TWO_TILES = {"tiles": [{}, {}]}
RESERVE = "reserve_devices(accelerator='intel')"


def fleet(*gpus, **keys):
    return {"vendor": "intel", "gpus": list(gpus), **keys}


def listed(box, *fields, **variables):
    columns = ", ".join(f"each.{field}" for field in fields)
    return box.ask(f"[[{columns}] for each in list_devices('intel')]", **variables)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ({MASK: ""}, [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ({MASK: "3, 1,9,1,"}, [(0, 1), (1, 1)]),
        ({MASK: "0x2,0.1,03"}, [(1, 0), (1, 1)]),
        ({MASK: "1,2,3", SELECTOR: "opencl:*;level_zero:0,2"}, [(0, 1), (1, 1)]),
        ({HIERARCHY: "COMPOSITE"}, [(0, None), (1, None)]),
        ({HIERARCHY: "COMPOSITE", MASK: "1.1,0.7"}, [(1, 1)]),
        ({HIERARCHY: "COMPOSITE", MASK: "1.0,0.1,1.1"}, [(0, 1), (1, None)]),
    ],
)
def test_each_ordinal_and_each_jobs_mask_name_the_right_tile(machine, variables, expected):
    code = """
        def taken_by_job(environment=None):
            return subprocess.check_output([*JOB, "--seconds", "0"], env=environment, text=True).strip()
        say(taken_by_job().split(","))
        say([each.uuid for each in list_devices("intel") if each.index is not None])
        held = []
        while not isinstance(each := attempt(lambda: reserve_devices(accelerator="intel")), str):
            held.append(each)
        say(sorted([*each.devices, *each.uuids, taken_by_job(each.environ())] for each in held))
    """
    ids = [gpu_id(*place) for place in expected]
    result = machine(fleet(TWO_TILES, TWO_TILES)).python(code, **variables)
    assert result.said == [ids, ids, [[ordinal, id_, id_] for ordinal, id_ in enumerate(ids)]]
    assert not result.stderr


@pytest.mark.parametrize("hierarchies", [("COMPOSITE", "FLAT"), ("FLAT", "COMPOSITE")], ids="-".join)
@pytest.mark.parametrize("faults", [[], ["not_in_sysman"]], ids=["in Sysman", "not in Sysman"])
def test_a_card_and_its_tile_are_never_both_claimed(machine, hierarchies, faults):
    box, reserve = machine(fleet(TWO_TILES | {"faults": faults})), "reserve_devices(allow_busy=True)"
    holder = box.start(f"say({reserve}.devices)\npause()", **{HIERARCHY: hierarchies[0]})
    assert holder.hear() == [0]
    assert "reserved" in box.ask(reserve, **{HIERARCHY: hierarchies[1]})
    holder.crash()
    assert box.ask(f"{reserve}.devices", **{HIERARCHY: hierarchies[1]}) == [0]


def test_hidden_tiles_are_listed_with_their_own_figures(machine):
    busy = {"processes": [{"memory_mib": 5000, "pid": 5000001}], "utilization": 70}
    box = machine(fleet({"tiles": [{}, busy]}, {"tiles": [busy, {"used_mib": 900}]}))
    rows = listed(box, "uuid", "index", "used_memory // 2**20", "utilization", **{MASK: "2"})
    assert rows == [
        [gpu_id(0, 0), None, 28, 0],
        [gpu_id(0, 1), None, 5028, 70],
        [gpu_id(1, 0), 0, 5028, 70],
        [gpu_id(1, 1), None, 928, 0],
    ]


def test_a_cards_processes_are_put_on_a_tile_only_where_that_is_known(machine):
    busy = {"processes": [{"memory_mib": 5000}]}
    box = machine(fleet({"tiles": [{}, busy]}, {"tiles": [busy, busy]}))
    memories = box.ask("[[job.memory for job in each.processes] for each in list_devices('intel')]")
    assert memories == [[], [5000 * MIB], [None, None], [None, None]]
    assert listed(box, "status") == [["usable"], ["occupied"], ["occupied"], ["occupied"]]


def test_two_tiles_come_from_one_card(machine):
    box = machine(fleet({"tiles": [{"used_mib": 9000}, {}]}, TWO_TILES))
    assert box.ask("reserve_devices(2, accelerator='intel').uuids") == [gpu_id(1, 0), gpu_id(1, 1)]


def test_a_small_job_at_full_load_is_seen_and_a_desktop_is_no_job(machine):
    small = {"processes": [{"memory_mib": 300}], "utilization": 95}
    desktop = {"processes": [{"memory_mib": 1500, "type": "graphics"}], "utilization": 60}
    box = machine(fleet(small, desktop))
    first, second = box.python(f"held = {RESERVE}\nsay(held.devices)\nsay(attempt(lambda: {RESERVE}))").said
    assert first == [1] and "95% load" in second


def test_an_integrated_gpu_beside_an_arc_is_used_only_when_shown_alone(machine):
    box = machine("intel/arc-desktop")
    assert box.ask(f"{RESERVE}.uuids") == [gpu_id(1)]
    assert "leaves out an integrated GPU" in box.ask("reserve_devices(2, accelerator='intel')")
    assert listed(box, "uuid", "index", "shared_memory", **{MASK: "1"}) == [
        [gpu_id(1), None, False],
        [gpu_id(0), 0, True],
    ]


def test_readings_do_not_come_from_another_card_where_sysman_lacks_one(machine):
    old = {"integrated": True, "second_driver": True, "processes": [{"memory_mib": 3000}], "utilization": 99}
    box = machine(fleet(old, {"faults": ["not_in_sysman"]}))
    rows = listed(box, "uuid", "index", "free_memory", "utilization", "status")
    assert rows[0] == [gpu_id(1), 0, None, None, "occupied"]
    assert "unknown" in box.ask("reserve_devices(accelerator='intel', min_free='1GiB')")
    job = box.cli("run", "--allow-busy", "--", sys.executable, JOB, "--seconds", 0)
    assert job.stdout.strip() == gpu_id(1)


def test_a_kernel_that_calls_all_memory_free_is_not_believed(machine):
    box = machine(fleet({"processes": [{"memory_mib": 40960}]}, {}, defaults={"faults": ["unprivileged"]}))
    assert listed(box, "used_memory", "free_memory", "status") == [[None, None, "occupied"]] * 2
    assert "CAP_PERFMON" in box.ask(RESERVE)
    assert box.cli("find", "--allow-busy", "--min-free", "9GiB").stdout == "1\n"


@pytest.mark.parametrize("call", ["zesInit", "zesMemoryGetState"])
def test_a_card_whose_memory_cannot_be_read_is_refused_with_the_call_that_failed(machine, call):
    box = machine(fleet({}, failing=f"{call}:error"))
    refusal = box.ask(RESERVE)
    assert f"could not be read ({call} gave" in refusal and "CAP_PERFMON" not in refusal
    assert box.ask("reserve_devices(accelerator='intel', allow_busy=True).devices") == [0]


def test_sick_cards_are_named_by_address_and_jobs_miss_them(machine):
    faults = "lost", "wedged", "ecc_uncorrectable", "remap_pending", "hidden_processes"
    box = machine(fleet(*({"faults": [fault]} for fault in faults)))
    reasons = [reason for (reason,) in listed(box, "reason")]
    assert "lost" in reasons[0] and "xpu-smi config -d 0000:18:00.0 --reset" in reasons[0]
    assert "wedged" in reasons[1] and "0000:25:00.0" in reasons[1] and "xpu-smi health" in reasons[2]
    assert box.cli("run", "--", sys.executable, JOB, "--seconds", 0).stdout.strip() == gpu_id(4)
    assert {event["gpu"] for event in box.events("ctxCreate")} == {4}


def test_a_hung_card_hides_no_other_and_a_mask_gets_round_it(machine):
    box = machine(fleet({}, {"faults": ["sysman_hang"]}, {}))
    assert box.ask("reserve_devices(2, accelerator='intel').devices", **{MASK: "0,2"}) == [0, 1]
    assert listed(box, "status", ANYDEVICE_DRIVER_TIMEOUT="3") == [["usable"], ["unhealthy"], ["usable"]]


def test_a_waiter_gets_the_card_when_a_strangers_job_ends(machine):
    box = machine(fleet({"processes": [{"memory_mib": 40000}]}))
    waiter = box.start("say(reserve_devices(accelerator='intel', timeout=100).uuids)")
    until(lambda: len(box.events("zesInit")) > 1)  # The second is the monitor's.
    box.change(fleet({}))
    assert waiter.hear() == [gpu_id(0)]


def test_the_monitors_first_reading_already_has_the_load(machine):
    code = """
        from anydevice.utilities.system.children import Children
        from anydevice.utilities.vendors.base import Scan
        from anydevice.utilities.vendors.intel.vendor import Intel
        vendor = Intel()
        with Children() as children:
            monitor = vendor.monitor(vendor.scan(Scan(usage=True)).devices, children)
            while not (devices := monitor.to_devices(children.receive()[1])):
                pass
        say(devices[0].reading.load)
    """
    assert machine(fleet({"processes": [{"memory_mib": 300}], "utilization": 95})).python(code).said == [95]


@pytest.mark.parametrize(
    ("keys", "variables", "words"),
    [
        ({"driver": "not_loaded"}, {}, "finds no Intel GPU"),
        ({"defaults": {"faults": ["lost"]}}, {}, "xpu-smi discovery"),
        ({}, {MASK: "-1"}, "hides every GPU"),
        ({}, {MASK: "7"}, "names none of the GPUs"),
        ({}, {MASK: "all"}, "cannot read 'all'"),
        ({}, {MASK: ",".join(f"7.{tile}" for tile in range(500))}, "names none of the GPUs"),
        ({}, {MASK: "1", SELECTOR: "level_zero:1"}, "counts only the devices that ZE_AFFINITY_MASK leaves"),
    ],
)
def test_the_reason_for_no_gpu_is_given(machine, keys, variables, words):
    assert words in machine(fleet({}, {}, **keys)).ask(RESERVE, **variables)


def test_a_card_without_its_kernel_module_is_no_reason_for_the_cpu(machine):
    box = machine(fleet({}, driver="not_loaded")).with_torch("2.99+xpu", xpu="20250101")
    (box.folder / "torch/__init__.py").write_text("class xpu:\n    device_count = int")
    auto = "anydevice.get_accelerator().name()"
    assert "modprobe xe" in box.ask(auto)
    box.change(fleet(driver="not_loaded"))
    assert box.ask(auto) == "cpu"


def test_find_refuses_where_the_selector_would_choose_again(machine):
    box = machine(fleet({}, {}, {}))
    refused = box.cli("find", **{SELECTOR: "level_zero:1"})
    assert (refused.returncode, refused.stdout) == (2, "") and "anydevice run" in refused.stderr
    assert listed(box, "status") == [["usable"]] * 3
    assert box.cli("find", **{SELECTOR: "level_zero:gpu", MASK: "2"}).stdout == "2\n"


def test_a_job_on_the_cpu_sees_no_gpu(machine):
    result = machine(fleet({})).cli("run", "--accelerator", "cpu", "--", sys.executable, JOB)
    assert "zeInit: no GPU" in result.stderr
