"""A call has the code and leaves the files that a script of its own would, or its future fails."""

import signal

from machine import is_running, until


def test_every_call_runs_the_code_as_the_sweep_first_saw_it(lab, spawns):
    result = lab("no-driver", spawns).run("""
        import importlib, inspect, pathlib
        def write(name, value):
            pathlib.Path(f"{name}.py").write_text(f"def value(): return {value}")
            importlib.invalidate_caches()
            time.sleep(0.05)  # What is written just as a task starts may be the task's own.
        def trial(number):
            import only_in_tasks
            pathlib.Path("generated.py").write_text(f"value = {number}")
            importlib.invalidate_caches()
            import generated
            source = inspect.getsource(model.value)
            return [model.value(), only_in_tasks.value(), generated.value, source[-2:]]
        write("model", 1), write("only_in_tasks", 2)
        import model
        with DevicePoolExecutor() as pool:
            say(pool.submit(trial, 3).result())
            write("model", 1000), write("only_in_tasks", 2000)
            say(pool.submit(trial, 30).result())
            pool.submit(await_file, "reloaded")
            before = pool.submit(model.value)
            importlib.reload(model)
            after = pool.submit(model.value)
            pathlib.Path("reloaded").touch()
        say([before.result(), after.result()])
    """)
    assert result.said == [[1, 2, 3, "1\n"], [1, 2, 30, "1\n"], [1, 1000]]


def test_files_that_a_call_leaves_open_are_complete(lab, spawns):
    machine = lab("no-driver", spawns)
    (machine.box.folder / "logs.py").write_text(
        "import gzip, json, zipfile\n"
        "class Summary:\n"
        "    def __del__(self):\n"
        "        with open('summary.json', 'w') as file: json.dump('module', file)\n"
        "def start():\n"
        "    global log, archive, summary\n"
        "    log, archive = gzip.open('module.gz', 'wt'), zipfile.ZipFile('module.zip', 'w')\n"
        "    summary = Summary()\n"
        "    log.write('module'), archive.writestr('log', 'module')\n"
    )
    result = machine.run("""
        import bz2, gzip, lzma, pathlib, threading, zipfile
        def trial():
            global log, archive, cycle
            import logs
            logs.start()
            log, archive, cycle = gzip.open("own.gz", "wt"), zipfile.ZipFile("own.zip", "w"), lambda: cycle
            log.write("own"), archive.writestr("log", "own")
            os.kept_by_a_library = gzip.open(bz2.open(lzma.open("library.xz", "wb"), "wb"), "wb")
            os.kept_by_a_library.write(b"library")
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            threading.Timer(0.3, pathlib.Path("checkpoint").touch).start()
        DevicePoolExecutor().submit(trial).result()
        say([gzip.open(f"{name}.gz", "rt").read() for name in ("module", "own")])
        say([zipfile.ZipFile(f"{name}.zip").read("log").decode() for name in ("module", "own")])
        say([gzip.open(bz2.open(lzma.open("library.xz")), "rt").read(), json.load(open("summary.json"))])
        say(os.path.exists("checkpoint"))
    """)
    assert result.said == [["module", "own"], ["module", "own"], ["library", "module"], True]
    assert not result.stderr


def test_a_call_whose_files_are_lost_after_it_has_returned_fails(lab):
    result = lab("no-driver").run("""
        import threading
        def fill_the_disk():
            global log
            log = open("/dev/full", "w")
            log.write("lost")
        def die_while_saving():
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with DevicePoolExecutor() as pool:
            say([attempt(pool.submit(trial).result) for trial in (fill_the_disk, die_while_saving)])
    """)
    full, killed = result.said[0]
    assert "No space left" in full and "killed by SIGKILL" in killed


def test_a_background_writer_may_finish_and_one_that_does_not_fails_the_call(lab, spawns):
    result = lab("no-driver", spawns).run("""
        from anydevice.executor import starters
        def write_in_background():
            global writer  # It sees the end of its input only when the task ends.
            command = "cat > draft; sleep 0.3; mv draft log"
            writer = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE)
            writer.stdin.write(b"whole")
        with DevicePoolExecutor() as pool:
            pool.submit(write_in_background).result()
            say(open("log").read())
            starters.LEFTOVER_SECONDS = 0.1
            error = pool.submit(lambda: subprocess.Popen(["sleep", "600"]).pid).exception()
            say([str(error), error.result])
    """)
    log, (error, pid) = result.said
    assert log == "whole" and "(sleep)" in error and "start_new_session" in error and not is_running(pid)


def test_a_background_writer_ends_with_the_caller(lab):
    machine = lab(1)
    sweep = machine.start("""
        def trial():
            if not os.fork():
                time.sleep(600)
            say(os.getpid())
        DevicePoolExecutor().submit(trial).result()
    """)
    task = sweep.hear()
    until(lambda: not is_running(task))
    sweep.send_signal(signal.SIGKILL)
    machine.await_nothing_left()


def test_a_calls_fork_exits_with_its_own_status(lab):
    result = lab("no-driver").run("""
        def trial():
            if not (pid := os.fork()):
                sys.exit(3)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        say(DevicePoolExecutor().submit(trial).result())
    """)
    assert result.said == [3]
