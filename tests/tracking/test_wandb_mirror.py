"""The real client: offline, and online against a stand-in server on the loopback address."""

import gzip
import json
import shlex
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import wandb

import workbench as wb
from tests.processes import TINY, python, run
from tests.servers import serving

AUTO = (*TINY, "wandb.mode=auto")


def read_back(folder, what, *options):
    (offline,) = Path(folder).glob("wandb/offline-run-*")
    return run(sys.executable, "-m", "wandb", "leet", what, offline, *options).stdout


def as_a_user(*arguments, url, key=None, status=0):
    """With none of this machine's W&B settings or credentials."""
    own = {"WANDB_MODE": None, "WANDB_BASE_URL": url, "WANDB_API_KEY": key}
    files = {"NETRC": Path("netrc").absolute(), "WANDB_CONFIG_DIR": Path.cwd()}
    return python(*arguments, status=status, no_proxy="127.0.0.1", **own, **files)


@pytest.fixture
def server():
    """Answers just enough for a run to open and close. `requests` holds what it was sent."""

    class Server(BaseHTTPRequestHandler):
        refusal = None
        requests = []  # noqa: RUF012

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            self.requests.append(request)
            project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
            bucket = {
                "id": "b",
                "name": request.get("variables", {}).get("name"),
                "project": project,
            }
            data = {"upsertBucket": {"bucket": bucket}, "viewer": {"id": "v", "entity": "team"}}
            data["createRunFiles"] = {"runID": "b", "uploadHeaders": [], "files": []}
            reply = json.dumps({"data": data}).encode()
            self.send_response(self.refusal or 200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *arguments):
            pass

    with serving(Server) as Server.url:
        yield Server


def test_with_no_login_a_sweep_logs_offline_one_run_a_job(server):
    said = as_a_user("-m", "workbench.run", "-m", *AUTO, "seed=0,1,2", url=server.url).stdout
    runs = sorted(map(wb.load_run, Path("runs").glob("smoke-*")), key=lambda r: r.config["seed"])
    assert len({own.summary["wandb"]["id"] for own in runs}) == 3 and not server.requests
    for seed, own in enumerate(runs):
        command = own.summary["wandb"]["sync"]
        assert command in said and list(Path(shlex.split(command)[2]).glob("*.wandb"))
        assert json.loads(read_back(own, "summary"))["config"]["seed"] == seed


def test_the_offline_copy_holds_every_row():
    own = wb.train(*AUTO, "out='a b'")
    keys = ["step", "train/loss", "mask/flip_rate", "speed/step_ms"]
    text = read_back(own, "history", "--keys", ",".join(keys), "--limit", "99")
    theirs, ours = json.loads(text)["rows"], own.history
    assert [[row[key] for key in keys] for row in theirs] == [[r[k] for k in keys] for r in ours]


def test_a_user_who_is_logged_in_logs_online(server):
    said = as_a_user("-m", "workbench.run", *AUTO, "out=run", url=server.url, key="k" * 40).stdout
    own = wb.load_run("run")
    assert own.summary["wandb"]["mode"] == "online" and own.summary["wandb"]["url"] in said
    files = [request["files"] for request in server.requests if request.get("files")]
    lines = [line for f in files for line in f.get("wandb-history.jsonl", {}).get("content", [])]
    assert [json.loads(line)["train/loss"] for line in lines] == [
        row["train/loss"] for row in own.history
    ]


def test_a_server_that_refuses_leaves_an_offline_copy(server):
    server.refusal = 401
    said = as_a_user("-m", "workbench.run", *AUTO, "out=run", url=server.url, key="k" * 40)
    assert "logging offline" in said.stderr and "wandb sync" in said.stdout
    assert wb.load_run("run").status == "finished"


@pytest.mark.parametrize(("owner", "name"), [(wandb, "init"), (wandb.Run, "log")])
def test_a_failing_client_costs_one_warning_and_no_more(owner, name, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise OSError("disk on fire")

    monkeypatch.setattr(owner, name, fail)
    with pytest.warns(wb.WorkbenchWarning, match="disk on fire") as said:
        own = wb.train(*AUTO)
    assert [warning.category for warning in said].count(wb.WorkbenchWarning) == 1
    assert own.status == "finished" and own.history[-1]["step"] == 6
    assert "failed (OSError: disk on fire)" in capsys.readouterr().out


def test_a_run_that_the_user_has_open_is_left_alone():
    with wandb.init(mode="offline", dir=".") as theirs:
        own = wb.train(*AUTO)
        assert wandb.run is theirs and own.summary["wandb"]["id"] != theirs.id
        theirs.log({"still": 1})


def test_the_next_run_recovers_after_the_clients_process_dies():
    script = f"""
import os, signal, wandb, workbench as wb
from workbench.tracking.wandb_mirror import WandbMirror
log = WandbMirror.log
def crash(*arguments):
    WandbMirror.log = log
    os.kill(wandb.setup()._connection._proc._process.pid, signal.SIGKILL)
WandbMirror.log = crash
for out in ("first", "second"):
    wb.train(*{AUTO}, "out=" + out)
"""
    said = python("-c", script).stderr
    assert said.count("W&B failed") == 1 and "Traceback" not in said
    first, second = (wb.load_run(out).summary for out in ("first", "second"))
    assert first["status"] == "finished" and "error" in first["wandb"]
    assert "error" not in second["wandb"]
