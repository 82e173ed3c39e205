"""Time the calls that a training loop makes on every step, beside the torch calls that they wrap."""

import contextlib
import functools
import subprocess
import sys
import timeit

from harness import interleave, machine, report


def compare(what, ours, theirs, names, allowance):
    timers = {code: timeit.Timer(code, globals=names) for code in (ours, theirs)}
    micros = interleave({code: lambda t=timer: t.timeit(1000) * 1000 for code, timer in timers.items()}, 31)
    extra = micros[ours] - micros[theirs]
    figure = f"{micros[ours]:.2f} - {micros[theirs]:.2f} = {extra:+.2f} µs"
    report(what, figure, f"at most {allowance:+} µs", extra <= allowance)


def measure():
    import torch

    from anydevice.accelerators import get_accelerator, num_cuda_devices

    cuda, cpu = get_accelerator("cuda"), get_accelerator("cpu")
    names = {"torch": torch, "cuda": cuda, "cpu": cpu, "num_cuda_devices": num_cuda_devices}
    print("Simulated driver; medians of 31 interleaved rounds of 1,000 calls.")
    for count in ("num_cuda_devices()", "cuda.is_available()"):
        compare(f"{count} - torch.cuda.device_count()", count, "torch.cuda.device_count()", names, 0)
    names["device"] = cuda.device(1)
    torch.set_float32_matmul_precision("high")  # Or setup_device would advise it.
    cuda.setup_device(names["device"])
    torch.empty(1, device="cuda")
    for ours, theirs in (
        ("cuda.synchronize()", "torch.cuda.synchronize()"),
        ("cuda.synchronize(device)", "torch.cuda.synchronize(device)"),
        ("cuda.device(1)", "torch.device('cuda', 1)"),
        ("cuda.device()", "torch.device('cuda', torch.cuda.current_device())"),
        ("with cuda.autocast(): pass", "with torch.autocast('cuda', dtype=torch.bfloat16): pass"),
        ("cpu.synchronize()", "torch.cpu.synchronize()"),
        ("cpu.device()", "torch.device('cpu')"),
        ("with cpu.autocast(torch.bfloat16): pass", "with torch.autocast('cpu', dtype=torch.bfloat16): pass"),
    ):
        compare(f"{ours} - torch's", ours, theirs, names, 1)
    compare_precisions(torch, cpu)


def compare_precisions(torch, cpu):
    """Time a training step of a small transformer on this machine's real CPU."""
    model = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    inputs, optimizer = torch.randn(8, 64, 128), torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(context):
        with context():
            loss = model(inputs).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    contexts = {
        "float32": contextlib.nullcontext,
        "fastest": lambda: cpu.autocast("fastest"),
        "bfloat16": lambda: cpu.autocast(torch.bfloat16),
    }
    steps = {name: functools.partial(step, context) for name, context in contexts.items()}
    seconds = interleave(
        {name: lambda s=each: timeit.timeit(s, number=1) for name, each in steps.items()}, 31
    )
    fastest, default = (seconds[name] / seconds["float32"] for name in ("fastest", "bfloat16"))
    figure = f"{fastest:.2f} ({cpu.autocast_dtype('fastest')}; the default: {default:.2f})"
    report("A CPU step under autocast('fastest') / in float32", figure, "at most 1.05", fastest <= 1.05)


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        measure()
    else:
        with machine("idle-8xh100", cudart=True) as env:
            subprocess.run([sys.executable, __file__, "--inside"], env=env, check=True)
