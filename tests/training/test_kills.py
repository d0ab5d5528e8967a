"""Real processes that are killed, run out of room, or meet in one run. They fork from this one."""

import itertools
import multiprocessing
import os
import resource
import shlex
import signal
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.processes import CHECKOUT, run
from tests.training import small
from tests.training.small import assert_same_bits, resume, train

FORK = multiprocessing.get_context("fork")
OPTIONS = {"method": "rigl", "model__noisy": True, "trainer__steps": 6, "trainer__log_every": 3}


@pytest.fixture
def whole():
    return train(**OPTIONS, trainer__checkpoint_every=3, out="whole")


def in_a_process(prepare, **options):
    def work():
        prepare()
        train(**OPTIONS, trainer__checkpoint_every=3, **options)

    process = FORK.Process(target=work)
    process.start()
    return process


def status_of(process):
    process.join()
    return process.exitcode


def kill_before(count):
    """Before the process makes that many changes to the checkpoints, the rows or the weights."""
    changes = itertools.count(1)

    def watch(event, arguments):
        if event in ("open", "os.rename", "os.remove"):
            path, reads = str(arguments[0]), event == "open" and arguments[1] in ("r", None)
            wanted = any(name in path for name in ("checkpoints", "jsonl", "model."))
            if wanted and not reads and next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def test_a_kill_before_any_write_loses_nothing(whole):
    for count in itertools.count(1):
        out = f"killed-{count}"
        status = status_of(in_a_process(lambda count=count: kill_before(count), out=out))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert_same_bits(resume(out), whole)
        assert not list(Path(out).rglob("*.tmp"))
    assert count > 12


@pytest.mark.parametrize("fatal", [True, False], ids=["killed half way", "no room"])
def test_a_checkpoint_that_is_cut_short_leaves_the_last_one(whole, fatal, capfd):
    size = (whole.path / "checkpoints/step-00000003.pt").stat().st_size

    def limit(event):
        if event.step == 5:  # from now on the system lets no file grow beyond this
            resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))

    def prepare():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)

    status = status_of(in_a_process(prepare, out="run", callbacks=limit))
    assert status == (-signal.SIGXFSZ if fatal else 1)
    assert [path.stat().st_size for path in Path("run").rglob("*.tmp")] == [size // 2] * fatal
    assert wb.load_run("run").status == ("running" if fatal else "failed")
    assert fatal or "File too large. Make room, and resume with" in capfd.readouterr().err
    assert_same_bits(resume("run"), whole)


def test_a_second_process_is_kept_out_until_the_first_is_killed(whole):
    inside = FORK.Event()

    def stay(event):
        if event.step == 4:
            inside.set()
            while True:
                signal.pause()

    process = in_a_process(lambda: None, out="run", callbacks=stay)
    try:
        assert inside.wait(600)
        with pytest.raises(wb.InputError, match="another process is writing"):
            resume("run")
    finally:
        process.kill()
    assert status_of(process) == -signal.SIGKILL
    assert_same_bits(resume("run"), whole)


def test_the_printed_command_works_as_it_is_printed(capsys, monkeypatch):
    """With the user's code in a folder that the new process is not told of."""
    Path("code").mkdir()
    Path("code/stopper.py").write_text(
        "import signal\ndef stop(event):\n    if event.step == 2: signal.raise_signal(15)"
    )
    monkeypatch.syspath_prepend(Path("code").absolute())
    config = small.config(**OPTIONS, out="a b=c's", callbacks=[{"_target_": "stopper.stop"}])
    with pytest.raises(KeyboardInterrupt):
        small.launch(config)
    command = capsys.readouterr().err.splitlines()[-1]
    assert shlex.split(command)[1:3] == ["-m", "workbench.run"]
    run("sh", "-c", command, PYTHONPATH=CHECKOUT)
    assert_same_bits(wb.load_run("a b=c's"), train(**OPTIONS))
    assert not any("=" in path.name for path in Path("a b=c's").rglob("*"))
