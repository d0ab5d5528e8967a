"""The real client: offline, and online against a stand-in server on the loopback address."""

import gzip
import json
import os
import re
import shlex
import shutil
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from PIL import Image

import workbench as wb
from tests.processes import TINY, python, run
from tests.servers import serving
from tests.training import small
from workbench.tracking.dashboard import outline, workspace

AUTO = (*TINY, "wandb.mode=auto")
QUIET = (*AUTO, "model.width=64")  # or it would warn that most of its weights are embeddings
BLOCK = 32768  # the client writes its file in blocks of this many bytes


def read_back(folder, what, *options):
    (offline,) = Path(folder).glob("wandb/offline-run-*")
    return run(sys.executable, "-m", "wandb", "leet", what, offline, *options).stdout


def records(folder, kind):
    lines = map(json.loads, read_back(folder, "inspect", "--json").splitlines())
    return [record[kind] for record in lines if record["type"] == kind]


def as_a_user(*arguments, url, key=None, status=0, mode=None):
    """With none of this machine's W&B settings or credentials."""
    own = {"WANDB_MODE": mode, "WANDB_BASE_URL": url, "WANDB_API_KEY": key}
    files = {"NETRC": Path("netrc").absolute(), "WANDB_CONFIG_DIR": Path.cwd()}
    return python(*arguments, status=status, no_proxy="127.0.0.1", **own, **files)


@pytest.fixture
def server():
    """Answers just enough for a run to open and close. `requests` holds what it was sent."""

    class Server(BaseHTTPRequestHandler):
        refusal = earlier = None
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
            data["project"] = {"artifact": None}  # the table of layers is an artifact
            data["model"] = {"bucket": self.earlier, "entity": project["entity"]}
            version = {
                "id": "a",
                "state": "COMMITTED",
                "artifactSequence": {"latestArtifact": None},
            }
            data["createArtifact"] = {"artifact": version}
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
        opened = records(own, "run")[0]
        config = opened["config"]["update"]
        assert (config["seed"], config["method_name"], config["method"]["decay"]) == (
            seed,
            "sr_ste",
            2e-4,
        )
        assert (
            opened["run_group"] == f"smoke/{runs[0].summary['sweep']}" == f"smoke/{config['sweep']}"
        )


def test_the_offline_copy_holds_every_row():
    own = wb.train(*AUTO, "out='a b'")
    keys = ["step", "train/loss", "mask/flip_rate", "speed/step_ms"]
    text = read_back(own, "history", "--keys", ",".join(keys), "--limit", "99")
    theirs, ours = json.loads(text)["rows"], own.history
    assert [[row[key] for key in keys] for row in theirs] == [[r[k] for k in keys] for r in ours]


def test_every_panel_of_the_dashboard_has_its_metric_in_a_real_run():
    own = wb.train(*AUTO, "trainer.compare_dense=true")
    rows = [record["item"] for record in records(own, "history")]
    logged = {
        *(key for row in rows for key in row),
        *(k for r in records(own, "summary") for k in r.get("update", ())),
    }
    keys = {key.removesuffix("._type") for key in logged}
    built = workspace("team", "project", "view")
    assert built._to_model().model_dump_json().count("speed/samples_per_s") >= 2
    panels = outline(built)
    assert list(dict.fromkeys(panel[0] for panel in panels)) == [
        "Accuracy",
        "Throughput",
        "Mask statistics",
        "Layers",
    ]
    for *_, title, metrics in panels:
        assert set(metrics) - {"step"}, title
        for metric in metrics:
            assert any(re.match(metric, k) if metric[0] == "^" else metric == k for k in keys), (
                metric
            )

    (folder,) = own.path.glob("wandb/offline-run-*/files")
    corner = np.array(Image.open(folder / rows[-1]["masks/corner.filenames"][0]))[::8, ::8]
    shade, opaque = corner[..., 0], corner[..., 1] == 255
    assert opaque[:, :16].all() and not opaque[:, 16:].any()
    assert np.array_equal(shade[:, :16] == 0, own.masks()["blocks.0.attention.qkv.weight"][:32])
    for key in ("masks/corner.filenames", "masks/overview.filenames"):
        assert len({Image.open(folder / name).size for name in rows[-1][key]}) == 1
    histograms = [
        row.get("histogram/blocks.0.mlp.up.weight/kept.values") for row in (rows[0], rows[-1])
    ]
    assert list(map(sum, histograms)) == pytest.approx([0.49, 0.49], abs=0.02)
    (table,) = folder.glob("media/table/*.json")
    assert [row[0] for row in json.loads(table.read_text())["data"]] == list(own.summary["layers"])


def test_the_dashboard_prints_with_no_account_and_asks_for_one_to_save(server):
    said = as_a_user("-m", "workbench.dashboard", "--dry-run", url=server.url).stdout
    assert "Accuracy against speed" in said
    assert "wandb login" in as_a_user("-m", "workbench.dashboard", url=server.url, status=2).stderr
    assert not server.requests


def test_what_the_artifact_holds_opens_as_the_run(monkeypatch, tmp_path):
    """The client stages the files for real. Only the server's part is played."""
    own = wb.train(*AUTO, "wandb.artifact=true")
    (staged,) = (record for record in records(own, "artifact") if record["type"] == "model")

    class Api:
        digest = staged["digest"]

        def artifact(self, name):
            if name != f"team/{staged['project']}/{staged['name']}:latest":
                raise wandb.errors.CommError("not found")
            return self

        def download(self, root):
            for entry in staged["manifest"]["contents"]:
                Path(root, entry["path"]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(entry["local_path"], Path(root, entry["path"]))
            return root

    monkeypatch.setattr(wandb, "Api", Api)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "elsewhere"))
    fetched = wb.load_run(own.summary["wandb"]["artifact"].replace("ENTITY", "team"))
    assert (fetched.status, fetched.history, fetched.mask_steps) == (
        "finished",
        own.history,
        own.mask_steps,
    )
    torch.testing.assert_close(fetched.model().state_dict(), own.model().state_dict())
    for address, message in (
        ("a/b/c", "cannot fetch"),
        ("a/b", "the form"),
        ("a/../c", "the form"),
    ):
        with pytest.raises(wb.InputError, match=message):
            wb.load_run(f"wandb://{address}")


def sent(server):
    files = [request["files"] for request in server.requests if request.get("files")]
    lines = [line for f in files for line in f.get("wandb-history.jsonl", {}).get("content", [])]
    return list(map(json.loads, lines))


def test_a_user_who_is_logged_in_logs_online(server):
    said = as_a_user("-m", "workbench.run", *AUTO, "out=run", url=server.url, key="k" * 40).stdout
    own = wb.load_run("run")
    assert own.summary["wandb"]["mode"] == "online" and own.summary["wandb"]["url"] in said
    assert [row["train/loss"] for row in sent(server)] == [row["train/loss"] for row in own.history]


def test_a_key_in_netrc_is_found_with_no_request_and_a_killed_run_goes_on_online(server):
    Path("netrc").write_text(f"machine {server.url[7:]} login user password {'k' * 40}\n")
    Path("metrics.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in (1, 2, 3)))
    server.earlier = {
        **{"id": "b", "name": "abc", "config": "{}", "summaryMetrics": "{}", "eventsTail": "[]"},
        **{"historyLineCount": 2, "historyTail": json.dumps(['{"_step": 2}']), "tags": []},
        **{"eventsLineCount": 0, "logLineCount": 0, "wandbConfig": '{"t": 1}'},
    }
    script = """
import pathlib, urllib.request, os
from workbench.tracking.wandb_mirror import WandbMirror, WandbSettings, logged_in
assert logged_in()
urllib.request.urlopen(os.environ["WANDB_BASE_URL"], b'{"asked": true}')
earlier = {"id": "abc", "mode": "online"}
settings = WandbSettings("online", media=False)
mirror = WandbMirror(settings, pathlib.Path.cwd(), {"name": "a"}, None, earlier)
mirror.log(4, {})
mirror.finish({"status": "finished", "layers": {}})
"""
    as_a_user("-W", "error::UserWarning", "-c", script, url=server.url, mode="offline")
    assert server.requests[0] == {"asked": True}
    assert [row["step"] for row in sent(server)] == [3, 4]


def test_a_name_that_wandb_refuses_is_named_and_costs_no_copy():
    with pytest.warns(wb.WorkbenchWarning) as said:
        own = wb.train(*QUIET, "wandb.project=a/b", f"wandb.tags=[good,{'t' * 65}]")
    tag, project = (str(w.message) for w in said if w.category is wb.WorkbenchWarning)
    assert "65 characters" in tag and "Invalid project name 'a/b'" in project
    opened = records(own, "run")[0]
    assert (opened["project"], opened["tags"]) == ("sparse-workbench", ["good"])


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
        own = wb.train(*QUIET)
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


@pytest.mark.parametrize("kept", [None, 0.8])
def test_a_resumed_run_keeps_its_id_and_has_each_row_once(kept):
    """kept: the share of the client's file that a kill leaves. With None, it was closed."""

    def fail(event):
        if event.step == 59:
            raise ZeroDivisionError

    every = {"trainer__steps": 60, "trainer__log_every": 1, "trainer__checkpoint_every": 30}
    with pytest.raises(ZeroDivisionError):
        small.train(**every, wandb__mode="offline", wandb__media=False, callbacks=fail, out="run")
    summary = wb.load_run("run").summary
    first = summary["wandb"]
    if kept is not None:
        del first["last_step"]
        Path("run/summary.json").write_text(json.dumps(summary))
        (file,) = Path("run").glob("wandb/offline-run-*/*.wandb")
        os.truncate(file, int(kept * file.stat().st_size) // BLOCK * BLOCK)
    own = small.resume("run")
    command = shlex.split(own.summary["wandb"]["sync"])
    assert command[:3] == shlex.split(first["sync"]) and len(command) == 4
    assert own.summary["wandb"]["id"] == first["id"]
    rows = []
    for folder in command[2:]:
        words = "history", folder, "--keys", "step,train/loss", "--limit", "99"
        rows += json.loads(run(sys.executable, "-m", "wandb", "leet", *words).stdout)["rows"]
    assert [row["step"] for row in rows] == [row["_step"] for row in rows] == [*range(1, 61)]
    assert [row["train/loss"] for row in rows] == [row["train/loss"] for row in own.history]
