"""The kernel's files for a fleet. One that begins with #! holds a rule for kernel.c to apply."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetsim import MIB, _given

from .fleet import Card, Node

_KFD = "sys/devices/virtual/kfd/kfd"
_FORBIDDEN = f"#!errno {errno.EPERM}"
_PROCESSOR_LINK, _PCIE, _XGMI = 1, 2, 11


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, folder: str, files: Mapping[str, object]) -> None:
        for name, value in files.items():
            if isinstance(value, dict):
                value = "\n".join(f"{key} {number}" for key, number in value.items())
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    def link(self, name: str, target: str) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(self.root / target, path.parent))


def write_kernel_files(tree: Tree, cards: Sequence[Card]) -> None:
    processors = 1 + max((card.spec["numa_node"] for card in cards), default=0)
    tree.write("", {"sys/module/amdgpu/initstate": "live", "dev/kfd": ""})
    tree.link("sys/class/kfd/kfd", _KFD)
    tree.write("process", {"pasid": 32768})
    if not any("hidden_processes" in card.spec["faults"] for card in cards):
        (tree.root / _KFD / "proc").mkdir(parents=True)
    for number in range(processors):
        properties = {"cpu_cores_count": 32, "simd_count": 0, "location_id": 0, "domain": 0}
        tree.write(f"{_KFD}/topology/nodes/{number}", {"gpu_id": 0, "name": "", "properties": properties})
        near = [node for card in cards if card.spec["numa_node"] == number for node in card.nodes]
        links = [(_PROCESSOR_LINK, other, 32) for other in range(processors) if other != number]
        _write_links(tree, number, links + [(_PCIE, processors + node.position, 20) for node in near])
    for card in cards:
        _write_card(tree, card)
        for node in card.nodes:
            _write_node(tree, node, processors)
            _write_links(tree, processors + node.position, _links_of(node, cards, processors))


def _pci_folder(card: Card) -> str:
    root_port = _given(card.spec["pcie_switch"], 16 + card.index)
    return f"sys/devices/pci0000:00/0000:00:{root_port:02x}.0/{card.address}"


def _write_card(tree: Tree, card: Card) -> None:
    spec, folder = card.spec, _pci_folder(card)
    has_errors = "ecc_uncorrectable" in spec["faults"]
    is_page_pending = has_errors or "remap_pending" in spec["faults"]
    load = _FORBIDDEN if "lost" in spec["faults"] or spec["asleep"] else f"#!load {card.index}"
    files = {
        "vendor": "0x1002",
        "device": f"{spec['device_id']:#06x}",
        "revision": "0x00",
        "numa_node": spec["numa_node"],
        "power/runtime_status": "suspended" if spec["asleep"] else "active",
        "gpu_busy_percent": load,
        "mem_info_vram_total": spec["memory_mib"] * MIB,
        "mem_info_vram_used": 0 if spec["shared_mib"] else f"#!used {card.index}",
        "ras/umc_err_count": f"ue: {2 if has_errors else 0}\nce: 0",
        "ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : P" if is_page_pending else "",
        f"hwmon/hwmon{card.index}/name": "amdgpu",
        f"hwmon/hwmon{card.index}/temp1_input": spec["temperature"] * 1000,
        f"hwmon/hwmon{card.index}/power1_average": spec["watts"] * 1_000_000,
    }
    if spec["name"]:
        files["product_name"] = spec["name"]
    if spec["unique_id"]:
        files["unique_id"] = f"{spec['unique_id']:016x}"
    if spec["partitions"]:
        files["current_compute_partition"] = "CPX"
    drm_card = f"card{card.nodes[0].position}"
    has_desktop = spec["display"] or any(each.get("type") == "graphics" for each in spec["processes"])
    files[f"drm/{drm_card}/{drm_card}-DP-{card.index}/enabled"] = "enabled" if has_desktop else "disabled"
    tree.write(folder, files)
    tree.link(f"sys/bus/pci/drivers/amdgpu/{card.address}", folder)


def _write_node(tree: Tree, node: Node, processors: int) -> None:
    card = node.card.spec
    # A further partition is a platform device, without the card's files.
    device = f"sys/devices/platform/amdgpu_xcp_{node.position}" if node.partition else _pci_folder(node.card)
    for name in (f"card{node.position}", f"renderD{node.render_minor}"):
        tree.link(f"{device}/drm/{name}/device", device)
        tree.link(f"sys/class/drm/{name}", f"{device}/drm/{name}")
    if not node.faults & {"no_permission", "no_render_node"}:
        rule = f"#!errno {errno.EACCES}" if "not_in_group" in node.faults else ""
        tree.write("dev/dri", {f"renderD{node.render_minor}": rule})
    files: dict[str, object] = {
        "gpu_id": node.gpu_id,
        "name": "ip discovery",
        "properties": {
            "cpu_cores_count": 0,
            "simd_count": 152,
            "mem_banks_count": 1,
            "array_count": 4,
            "simd_arrays_per_engine": 1,
            "cu_per_simd_array": 10,
            "simd_per_cu": 4,
            "gfx_target_version": card["gfx"],
            "vendor_id": 0x1002,
            "device_id": card["device_id"],
            "location_id": node.location,
            "domain": 0,
            "drm_render_minor": node.render_minor,
            "hive_id": card["hive"],
            "unique_id": node.spec["unique_id"],
        },
        "mem_banks/0/properties": {
            "heap_type": 1,
            "size_in_bytes": _given(card["shared_mib"], node.spec["memory_mib"]) * MIB,
        },
    }
    if "no_permission" in node.faults:
        files = dict.fromkeys(files, _FORBIDDEN)
    tree.write(f"{_KFD}/topology/nodes/{processors + node.position}", files)
    # kernel.c links this folder under the pid of every process that has a context.
    queue = f"#!queue {node.slot} {node.gpu_id}"
    tree.write(
        "process", {f"vram_{node.gpu_id}": f"#!vram {node.slot}", f"queues/{node.position}/gpuid": queue}
    )


def _links_of(node: Node, cards: Sequence[Card], processors: int) -> list[tuple[int, int, int]]:
    spec = node.card.spec
    links = [(_PCIE, spec["numa_node"], 20)]
    if spec["hive"] and not node.partition:
        peers = [card for card in cards if card is not node.card and card.spec["hive"] == spec["hive"]]
        links += [(_XGMI, processors + peer.nodes[0].position, 15) for peer in peers]
    return links


def _write_links(tree: Tree, number: int, links: Sequence[tuple[int, int, int]]) -> None:
    """Each link is a kind, the node at its other end, and a weight."""
    for index, (kind, peer, weight) in enumerate(links):
        properties = {"type": kind, "node_from": number, "node_to": peer, "weight": weight, "flags": 1}
        properties |= {"min_bandwidth": 50000, "max_bandwidth": 50000}
        tree.write(f"{_KFD}/topology/nodes/{number}/io_links/{index}", {"properties": properties})
