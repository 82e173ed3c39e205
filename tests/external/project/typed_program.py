"""What a user's type checker sees. `tox -e lint` checks this file, and fails on an unused `ignore`."""

import anydevice

acc: anydevice.Accelerator = anydevice.get_accelerator("auto")
ordinals: list[int] = anydevice.find_usable_cuda_devices(2, min_free="20G")
pin_memory: bool = acc.properties().supports_pinned_memory  # As DataLoader declares it.
rank: str = acc.world().rank  # type: ignore[assignment]
acc.select_device(min_fre="20G")  # type: ignore[call-arg]
anydevice.Trainer(devices=2, precision="mixed", min_free="20G", max_epochs=3)
anydevice.Trainer(max_epochs="three")  # type: ignore[arg-type]
