"""That the benchmark runs and checks its results. No test looks at a speed."""

import json

import pytest

import workbench as wb
from tests.processes import python
from workbench import backends
from workbench._timing import interleave
from workbench.benchmarks.command import bench_command


def test_it_reports_every_case_as_a_table_and_as_json():
    said = python("-m", "workbench.bench", "--quick", "--rounds", 2, "--threads", 1, "--json")
    results = json.loads(said.stdout)
    assert results["environment"]["threads"] == 1 and len(results["speed"]) == 15
    for row in results["speed"]:
        assert row["work"] in said.stderr and f"{row['speedup']:.2f}x" in said.stderr
    assert results["memory"]["dense_mb"] > 0 and results["budget"][0]["budget"] in said.stderr
    assert all(f"{row['share']:.2%}" in said.stderr for row in results["statistics"])
    assert (len(results["masks"]), len(results["statistics"])) == (11, 5)


@pytest.mark.parametrize("group", ["forward", "products", "layer", "step"])
def test_a_wrong_result_is_not_timed(group, monkeypatch):
    kernels = backends.load_cpu().kernels
    product = kernels.product
    monkeypatch.setattr(kernels, "product", lambda *arguments: product(*arguments) * 1.001)
    with pytest.raises(wb.BackendError, match="differs from stock torch"):
        bench_command(["--quick", "--only", group])


def test_the_views_on_request(capsys):
    bench_command(["--quick", "--only", "views", "--json"])
    assert len(json.loads(capsys.readouterr().out)["views"]) == 9


def test_the_sides_take_turns():
    calls = []
    times = interleave([lambda: calls.append("a"), lambda: calls.append("b")], rounds=3)
    assert "".join(calls) == "ab" * 5 and [len(own) for own in times] == [3, 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [("--only stpe", "Did you mean 'step'"), ("--json no/folder", "a folder that exists")],
)
def test_refusals(words, message):
    with pytest.raises(wb.InputError, match=message):
        bench_command(words.split())
