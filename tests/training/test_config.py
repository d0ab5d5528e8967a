import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import workbench as wb
from tests.processes import TINY
from workbench.sparsity import methods, schedules
from workbench.training.config.compose import compose_job, parse_request
from workbench.training.config.describe import describe
from workbench.training.config.settings import read_settings


def experiment(text):
    Path("mine/exp").mkdir(parents=True, exist_ok=True)
    content = text if isinstance(text, bytes) else text.encode()
    Path("mine/exp/mine.yaml").write_bytes(content)
    return ["--config-dir", "mine", "+exp=mine", *TINY[1:]]


@pytest.mark.parametrize(
    ("group", "by_name"), [("method", methods.BY_NAME), ("schedule", schedules.BY_NAME)]
)
def test_each_method_and_schedule_has_a_config_with_its_python_defaults(group, by_name):
    for name, cls in by_name.items():
        assert compose_job(parse_request([]), [f"{group}={name}"])[group] == describe(cls())


def test_the_methods_own_schedule_is_stored_in_full():
    assert wb.train(*TINY, "method=gmp", "schedule.warmup=1").config["schedule"] == {
        "_target_": "workbench.schedules.Cubic",
        **{"end": 0.75, "initial": 0.0, "warmup": 1, "refresh_every": 0.01, "dense_finish": 0},
    }


def test_a_config_is_stored_with_the_keys_that_it_was_written_with():
    config = compose_job(parse_request([]), ["~trainer.parallel", "~shrink", "~seed"])
    settings = read_settings(config)
    assert repr(settings.as_dict()) == repr(config)
    assert replace(settings, seed=3).as_dict() == {**config, "seed": 3}
    assert settings.as_dict(complete=True) == compose_job(parse_request([]), [])


@pytest.mark.parametrize("pattern", ["2:4", "1:16", "4:2:8", "'2:4'", "2:4t"])
def test_an_unquoted_pattern(pattern):
    lines = f"pattern: {pattern}\nlayers:\n  blocks: null\n  '*.up': 1:4\n"
    run = wb.train(*experiment("# @package _global_\n" + lines))
    layers = run.summary["layers"]
    assert run.config["pattern"] == layers["blocks.0.mlp.down.weight"]["pattern"]
    assert run.config["pattern"] == pattern.strip("'")
    assert layers["blocks.0.mlp.up.weight"]["sparsity"] == 0.75


@pytest.mark.parametrize("header", ["", "\ufeff# @package _global_\r\n"])
def test_the_package_line_may_be_missing_or_saved_by_notepad(header):
    lines = "defaults:\n  - smoke\n  - override /method: ste\nseed: 7\n"
    config = wb.train(*experiment(header + lines)).config
    assert (config["seed"], config["method"]["_target_"]) == (7, "workbench.methods.STE")


def test_an_experiment_of_ones_own_extends_a_shipped_one_and_is_stored_resolved():
    lines = "defaults: [smoke]\nname: w${model.width}\noptimizer:\n  betas: [0.8, 0.9]\n"
    config = wb.train(*experiment("# @package _global_\n" + lines)).config
    assert (config["name"], config["model"]["depth"]) == ("w16", 1)
    assert config["optimizer"]["betas"] == [0.8, 0.9]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sead=1", "unknown key 'sead'. Did you mean 'seed'"),
        ("+sead=1", "unknown key 'sead'. Did you mean 'seed'"),
        ("trainer.step=1", "Did you mean 'trainer.steps'"),
        ("+model.widht=8", "Did you mean 'model.width'"),
        ("+exp=smok", "unknown experiment 'smok'. Did you mean 'smoke'"),
        ("method=srste", "Did you mean 'sr_ste'"),
        ("Seed=1", "unknown key 'Seed'. Did you mean 'seed'"),
        ("Method=ste", "unknown key 'Method'. Did you mean 'method'"),
        ("pattern=4:2", "Did you mean '2:4'"),
        ("pattern=2x4", "Did you mean '2:4'"),
        ("exclude=[haed]", "unknown layer 'haed'. Did you mean 'head'"),
        ("layers=blocks.0.mpl", "unknown layer"),
        ("backend=cup", "Did you mean 'cpu'"),
        ("trainer.device=gpu", "unknown device 'gpu'"),
        ("trainer.device=cuda:99", "cuda:99"),
        ("trainer.precision=bfloat16", "Did you mean 'bf16'"),
        ("sparsity=0.9", "contradicts"),
        ("allocation=erk", "fixes it"),
        ("algorithm=bset", "Did you mean 'best'"),
        ("pattern=fan_in", "needs a sparsity"),
        ("method=srigl", "needs pattern 'fan_in'"),
        ("method.mvue=maybe", "true or false"),
        ("+schedule.end=0.5", "unknown key 'schedule.end'"),
        ("model.activation=relu", "Did you mean 'relu2'"),
        ("seed=-1", "seed must be"),
        ("seed=0,1", "-m"),
        ("seed", "key=value"),
        ("trainer.steps=-1", "steps must be a whole number from 0 to"),
        ("trainer.batch_size=two", "batch_size must be"),
        ("trainer.eval_every=-1", "eval_every must be"),
        ("model.width=18", "multiple of heads .*Try 16"),
        ("model=mlp", "needs in_features|unknown key"),
        ("task=classification", "Use task=next_token"),
        ("optimizer.lr=-1", "learning rate"),
        ("optimizer.lr=fast", "AdamW refused"),
        ("optimizer.lr=nan", "AdamW refused|optimizer.lr"),
        ("method.decay=-1", "decay must be"),
        ("schedule.warmup=99", "no sparse step"),
        ("data.root=nowhere", "nowhere"),
        ("wandb.mode=ofline", "Did you mean 'offline'"),
        ("name=???", "Missing mandatory value.* name"),
        ("name=${nothing}", "nothing"),
        ("out=a=b", "Quote"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(override, message):
    with pytest.raises(wb.InputError, match=message):
        wb.train(*TINY, override)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# @package _global_\ntrainer:\n  stpes: 3\n", "Did you mean 'trainer.steps'"),
        ("# @package _global_\nmethod: ste\n", "override /method"),
        ("# @package _global_\nseed: [1\n", "mine.yaml.*line"),
        ("# @package _global_\nseed: 1\nseed: 2\n", "duplicate key"),
        ("# @package _global_\nname: é\n".encode("latin-1"), "mine.yaml is not text in UTF-8"),
        ("seed: 1\n".encode("utf-16-le"), "mine.yaml is not text in UTF-8"),
        ("seed: 1\nname:\xa0a\npattern: 2:4\n", "no-break space in line 2"),
        ("Sparsity: 0.5\n", "unknown key 'Sparsity'. Did you mean 'sparsity'"),
    ],
)
def test_a_bad_experiment_file(text, message):
    with pytest.raises(wb.InputError, match=message):
        wb.train(*experiment(text))


CLEAN = "# @package _global_\nname: é\npattern: unstructured\nsparsity: 0.999\n"


def composed(*words):
    Path("mine").mkdir(exist_ok=True)
    request = parse_request(["--config-dir", "mine", *words])
    return compose_job(request, request.overrides)


def save(name, content):
    Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
    Path("mine", name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("optimizer/own.yaml", CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), "own"),
        ("optimizer/own.yaml", CLEAN.replace("\n", "\r\n").encode("utf-16"), "own"),
        ("optimizer/own.yaml", ("\ufeff" + CLEAN).encode("utf-16-be"), "own"),
        ("optimizer/own.yml", CLEAN, "own"),
        ("optimizer/own.yml", CLEAN, "own.yml"),
        ("Optimizer/Own.YAML", CLEAN, "OWN"),
        ("optimizer/own.yaml", CLEAN.replace("0.999", "99.9%"), "own"),
        ("optimizer/own.yaml", CLEAN.replace("0.999", "99.9 %"), "own"),
    ],
)
def test_a_file_as_people_save_it(name, content, word):
    save(name, content)
    config = composed(f"optimizer={word}")
    assert (config["name"], config["pattern"], config["sparsity"]) == ("é", "unstructured", 0.999)


def test_the_command_line_as_people_type_it():
    typed = composed("+exp=Smoke.yml", "method=RigL", "sparsity=90%", "trainer.eval_every=100%")
    clean = composed("+exp=smoke", "method=rigl", "sparsity=0.9", "trainer.eval_every=1.0")
    assert repr(typed) == repr(clean)


def test_a_percentage_stays_text_where_text_may_be_meant():
    config = composed("name=90%", "data._target_=mine.Data", "+data.split=10%")
    assert (config["name"], config["data"]["split"]) == ("90%", "10%")


def test_files_whose_names_are_alike():
    save("exp/Smoke.yaml", "seed: 7")
    assert [composed(f"+exp={name}")["seed"] for name in ("Smoke", "smoke")] == [7, 0]
    save("exp/Smoke.yml", "seed: 8")
    with pytest.raises(wb.InputError, match="may mean .*Smoke.yaml or .*Smoke.yml"):
        composed("+exp=Smoke")
    save("exp/smoke.yaml", "seed: 9")
    with pytest.warns(UserWarning, match="mine/exp/smoke.yaml is not read"):
        composed("+exp=smoke")


@pytest.mark.parametrize("folder", ["project/conf", "project", "."])
def test_a_target_lies_in_or_beside_the_config_folder(folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    Path("project/conf").mkdir(parents=True)
    module = f"optimizer_{len(folder)}"
    Path(folder, f"{module}.py").write_text("from torch.optim import AdamW as Own")
    run = wb.train("--config-dir", "project/conf", *TINY, f"optimizer._target_={module}.Own")
    assert run.status == "finished"


def test_it_works_inside_another_hydra_application():
    Path("theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        assert wb.train(*TINY).status == "finished"
        assert compose("theirs").answer == 42


@pytest.mark.parametrize("text", ["2024_01_15", "1.10", "007", "1e3", "true", "-0", "inf"])
def test_names_and_paths_stay_as_they_were_typed(text):
    keys = ["name", "out", "init_from", "exclude", "data.root", "wandb.group"]
    lines = [f"{key}: {text}" for key in keys[:4]] + [f"data: {{root: {text}}}"]
    in_a_file = experiment("\n".join([*lines, f"wandb: {{group: {text}, tags: [a, {text}]}}"]))
    for words in ([*(f"{key}={text}" for key in keys), f"wandb.tags=[a, {text}]"], in_a_file):
        config = composed(*words)
        assert {OmegaConf.select(OmegaConf.create(config), key) for key in keys} == {text}
        assert config["wandb"]["tags"] == ["a", text]


def test_the_same_key_in_a_users_own_node_keeps_its_type():
    assert composed(*experiment("model: {out: 10, name: 7}"))["model"]["out"] == 10


def test_train_takes_any_key_as_a_python_value():
    layers = {"blocks.*.mlp.up": {"pattern": "unstructured", "sparsity": np.float64(0.75)}}
    run = wb.train(
        *TINY,
        layers={**layers, "blocks.0.mlp.down": wb.patterns.NM(1, 4)},
        optimizer="sgd",
        model={"width": 8},
        trainer={"steps": 2},
        schedule=wb.schedules.Constant(refresh_every=2),
        name="${oc.env:HOME}",
        out=Path("it's here"),
        **{"optimizer.lr": 0.25},
    )
    found = {k: own["sparsity"] for k, own in run.summary["layers"].items() if not own["skipped"]}
    assert found == {"blocks.0.mlp.up.weight": 0.75, "blocks.0.mlp.down.weight": 0.75}
    config = run.config
    assert (run.path.name, run.summary["step"], config["name"]) == (
        "it's here",
        2,
        "${oc.env:HOME}",
    )
    assert (config["optimizer"]["_target_"], config["optimizer"]["lr"]) == ("torch.optim.SGD", 0.25)
    assert (config["model"]["width"], config["schedule"]["refresh_every"]) == (8, 2)
    assert wb.train(resume=run.path, trainer={"steps": 3}).config["name"] == "${oc.env:HOME}"
    for keys, message in (({"sead": 1}, "Did you mean 'seed'"), ({"seed": {1}}, "cannot be writ")):
        with pytest.raises(wb.InputError, match=message):
            wb.train(*TINY, **keys)
