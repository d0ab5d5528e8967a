import logging
import signal
import sys
import time
from pathlib import Path

import workbench as wb
from tests.processes import TINY, finish, python, start

RUN = ("-m", "workbench.run")


def test_the_command_and_wb_train_give_the_same_bits():
    python(*RUN, *TINY, "backend=cpu", "out='a b=c'")
    run = wb.train(*TINY, "backend=cpu", "out=here")
    assert sorted(path.name for path in Path().iterdir()) == ["a b=c", "here"]
    assert wb.load_run("a b=c").config == {**run.config, "out": str(Path("a b=c").absolute())}
    assert len({path.read_bytes() for path in Path().glob("*/model.safetensors")}) == 1


def test_bad_input_gets_one_line_and_status_2():
    said = python(*RUN, "+exp=quikstart", status=2).stderr
    assert said.startswith("error: unknown experiment 'quikstart'. Did you mean 'quickstart'?")
    assert said.count("\n") == 1


def test_hydra_shows_the_config():
    assert "width: 16" in python(*RUN, *TINY, "--cfg", "job").stdout
    assert not list(Path().iterdir())


def test_a_job_that_fails_does_not_stop_the_sweep():
    said = python(*RUN, *TINY, "optimizer.lr=1e30,0.01", "out=sweep", "-m", status=1).stderr
    assert "training stopped at step" in said and "Traceback" not in said
    assert [wb.load_run(f"sweep/{job}").status for job in (0, 1)] == ["failed", "finished"]


def test_a_run_that_is_terminated_says_so():
    process = start(sys.executable, *RUN, *TINY, "trainer.steps=1000000", "out=run")
    rows = Path("run/metrics.jsonl")
    while process.poll() is None and not (rows.exists() and rows.stat().st_size):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in finish(process, status=143).stderr
    assert wb.load_run("run").status == "interrupted"


def test_printing_a_config_refuses_a_bad_one_as_a_run_does():
    said = python("-m", "workbench.run", "+exp=smok", "--cfg", "job", status=2)
    assert "Did you mean 'smoke'" in said.stderr and "Traceback" not in said.stderr
    assert "name: smoke" in python("-m", "workbench.run", "+exp=smoke", "--cfg", "job").stdout


def test_the_logger_silences_a_run(capsys, caplog):
    wb.train(*TINY)
    assert "throughput" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING, "workbench"):
        wb.train(*TINY)
    assert capsys.readouterr().out == ""
