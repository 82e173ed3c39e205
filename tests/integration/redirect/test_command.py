import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

COMMAND = [sys.executable, "-m", "anydevice", "redirect"]


@pytest.fixture
def run(tmp_path):
    def start(*arguments, env=os.environ, **files):
        for name, code in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        return subprocess.run(
            [*COMMAND, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )

    return start


REPORT = "import json, sys; print(json.dumps([__name__, sys.argv[1:], 'torch' in sys.modules])); sys.exit(7)"


@pytest.mark.parametrize(
    "start",
    [
        ["--to", "cpu", "report.py"],
        ["--to= CPU ", "--slice-attention", "--", "report.py"],
        ["--to", "cpu", "-m", "report"],
        ["--to", "cpu", "-mreport"],
    ],
)
def test_arguments_and_status_are_the_programs(run, start):
    theirs = ["--to", "x", "-m", "-mx", "--help", "--", "", "cuda"]
    done = run(*start, *theirs, report=REPORT)
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (7, ["__main__", theirs, False], "")


def test_signal_is_the_programs(run):
    assert (
        run("--to", "cpu", "die.py", die="import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM
    )


def test_module_in_a_package_is_found_without_running_its_parents(run, tmp_path):
    (tmp_path / "package/tools").mkdir(parents=True)
    (tmp_path / "package/__init__.py").write_text("print('parent')")
    (tmp_path / "package/tools/train.py").write_text("print('train')")
    assert run("--to", "cpu", "-m", "package.tools.train").stdout.split() == ["parent", "train"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Give a script"),
        (["-m"], 2, "Give a script"),
        (["--to", "cpuu", "ok.py"], 2, "Did you mean 'cpu'"),
        (["--to", "directml", "ok.py"], 2, "directml is unavailable"),
        (["missing.py"], 127, "no script 'missing.py'"),
        (["-m", "missing"], 127, "no module 'missing'"),
        (["-m", "ok.py"], 127, "no module 'ok.py'"),
        (["-m", ".ok"], 127, "no module '.ok'"),
        (["-m", "email"], 126, "no __main__"),
        (["."], 126, "folder"),
    ],
)
def test_failure_is_one_line(run, arguments, status, message):
    done = run(*arguments, ok="print('ran')")
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("anydevice: ") and done.stderr.count("\n") == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--to"], "--to"), (["--too", "cpu", "ok.py"], "--too"), (["--to", "cpu", "-m", "json.no"], "json.no")],
)
def test_a_bad_option_or_a_missing_submodule_is_named(run, arguments, message):
    done = run(*arguments, ok="print('ran')")
    assert done.returncode and not done.stdout and message in done.stderr.splitlines()[-1]


def test_a_package_may_extend_its_own_path(run, tmp_path):
    (tmp_path / "package/elsewhere").mkdir(parents=True)
    (tmp_path / "package/__init__.py").write_text("__path__.append(__path__[0] + '/elsewhere')")
    (tmp_path / "package/elsewhere/train.py").write_text("print('train')")
    assert run("--to", "cpu", "-m", "package.train").stdout == "train\n"


def test_help(run):
    done = run("--help")
    assert done.returncode == 0 and "(SCRIPT | -m MODULE)" in done.stdout


def test_users_own_sitecustomize_still_runs(run, tmp_path):
    done = run(
        *("--to", "cpu", "show.py"),
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        sitecustomize="MARK = 'mine'",
        show="import sitecustomize, sys; print(sitecustomize.MARK, any('site_hook' in p for p in sys.path))",
    )
    assert (done.stdout.split(), done.stderr) == (["mine", "False"], "")


def test_python_without_anydevice_is_left_alone(run, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = run("--to", "cpu", "start.py", start="import os; os.system('bare/bin/python -c \"print(1)\"')")
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.every_torch
def test_spawned_ranks_train_together(run):
    script = """
        import multiprocessing, os

        def train(rank):
            import torch, torch.distributed as dist
            store = f"file://{os.getcwd()}/store"
            dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
            torch.cuda.set_device(rank)
            model = torch.nn.Linear(1, 1, bias=False).cuda(rank)
            model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank], output_device=rank)
            model(torch.full((1, 1), 2.0 + 2 * rank, device=f"cuda:{rank}")).backward()
            dist.barrier(device_ids=[rank])
            os.write(1, f"{model.module.weight.grad.item()} ".encode())
            dist.destroy_process_group()

        if __name__ == "__main__":
            ranks = [multiprocessing.get_context("spawn").Process(target=train, args=[n]) for n in (0, 1)]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
    """
    done = run("--to", "cpu", "ddp.py", env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, ddp=script)
    assert done.stdout.split() == ["3.0", "3.0"], done.stderr


def test_backends_own_package_may_be_what_imports_torch(run, three_adapters):
    script = "import torch_directml, torch; print(torch.ones(1).cuda().device, torch.cuda.device_count())"
    done = run("--to", "dml:1", "first.py", env=os.environ | three_adapters, first=script)
    assert done.stdout.split() == ["privateuseone:1", "1"], done.stderr
