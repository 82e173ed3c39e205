"""Prove that GPUs work: all at the same time, each in a child that is masked to it."""

from __future__ import annotations

from collections.abc import Sequence

from ...system.children import Child, Children, Message, driver_timeout, no_answer
from ...system.host import torch_build
from ..device import Gpu
from .masks import MASK

_MOST_SPARES = 16


class Prober(Children):
    def __init__(self) -> None:
        super().__init__()
        self._spares: list[Child] = []

    def warm_up(self, count: int) -> None:
        """Start interpreters now, while NVML is being read. They touch no GPU until they are told one."""
        if not torch_build().hip:
            self._spares += [self.start("cuda_worker") for _ in range(min(count, _MOST_SPARES))]

    def probe(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Return the GPUs, each now `proven` or with a `fault` or `refusal`. The children have ended."""
        if not gpus:
            return []
        self.seconds_left = driver_timeout()
        running = [self._launch(gpu) for gpu in gpus]
        answers: dict[Child, Message] = {}
        while len(answers) < len(running) and (answer := self.receive()):
            if answer[0] in running:
                answers.setdefault(*answer)
        self._spares.clear()
        self.close()
        return [_with_outcome(gpu, answers.get(child)) for gpu, child in zip(gpus, running, strict=True)]

    def _launch(self, gpu: Gpu) -> Child:
        if torch_build().hip:
            return self.start("rocm_worker").send({"ordinal": gpu.ordinal})
        child = self._spares.pop() if self._spares else self.start("cuda_worker")
        # A GPU that only CUDA knows may not answer to its UUID in a mask. The worker finds it anyway.
        return child.send({"probe": gpu.uuid}, {} if gpu.nvml_index is None else {MASK: gpu.uuid})


def _with_outcome(gpu: Gpu, answer: Message | None) -> Gpu:
    if answer is None:
        return gpu._replace(fault=f"hung: its probe gave {no_answer()}; it may need a reset", hung=True)
    if answer.get("busy"):
        return gpu._replace(refusal=f"it is full, or another process has it to itself ({answer['error']})")
    if "error" in answer:
        return gpu._replace(fault=f"its probe failed ({answer['error']}); it may need a reset")
    if gpu.measured or gpu.unified or gpu.total is None:
        return gpu._replace(proven=True, measured=True)
    # Without NVML this is the only reading, and it counts the probe's own context as used.
    return gpu._replace(proven=True, measured=True, free=answer["free"], used=gpu.total - answer["free"])
