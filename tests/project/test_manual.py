"""The docs say what the code does. test_commands.py runs their examples."""

import re
from pathlib import Path

import pytest
import yaml

import workbench as wb
from tests.processes import CHECKOUT, TINY, python
from workbench.sparsity import schedules
from workbench.sparsity.methods import BY_NAME

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES += sorted(CHECKOUT.glob("experiments/**/*.md"))


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)


def test_the_readme_loop():
    (loop,) = blocks("README.md", "python")
    assert re.search(
        r"2.weight +2:4t +\w+ +5\d.*timed against dense at 1024 tokens", python("-c", loop).stdout
    )


@pytest.mark.parametrize("name", BY_NAME)
def test_the_table_of_methods_has_the_true_defaults(name):
    lines = (CHECKOUT / "docs/methods.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| `{name}`, `{BY_NAME[name].__name__}`"))
    for option, value in vars(BY_NAME[name]()).items():
        assert f"`{option}={value!r}`".replace("'", '"') in row


def test_the_example_experiment():
    Path("mine/exp").mkdir(parents=True)
    Path("mine/exp/late.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    config = wb.train("--config-dir", "mine", "+exp=late", *TINY[1:]).config
    assert (config["pattern"], config["schedule"]["warmup"]) == ("2:4", 0.5)


def test_the_tables_of_keys_have_every_key_and_its_true_default():
    config = yaml.safe_load((CHECKOUT / "conf/config.yaml").read_text())
    del config["defaults"]
    page = (CHECKOUT / "docs/configuration.md").read_text()
    section = page.partition("\n## Keys\n")[2].partition("\n## ")[0]
    documented = {}
    for key, default in re.findall(r"^\| `(.*?)` \| `(.*?)` \|", section, re.MULTILINE):
        group, _, inner = key.rpartition(".")
        (documented.setdefault(group, {}) if group else documented)[inner] = yaml.safe_load(default)
    assert documented == config


def test_every_choice_of_a_group_is_on_its_page():
    pages = {"model": "data", "data": "data", "method": "methods", "schedule": "schedules"}
    for path in CHECKOUT.glob("conf/*/*.yaml"):
        page = CHECKOUT / f"docs/{pages.get(path.parent.name, 'configuration')}.md"
        rows = [line for line in page.read_text().splitlines() if line.startswith("|")]
        assert any(f"`{path.stem}`" in "".join(row.split("|")[1:3]) for row in rows), path


def test_the_table_of_schedules_has_the_true_defaults():
    page = (CHECKOUT / "docs/schedules.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| `(\w+\(.*?\))` \|", page, re.MULTILINE))
    documented = {name: eval(call, dict(vars(wb.schedules))) for name, call in rows.items()}
    assert documented == {name: make() for name, make in schedules.BY_NAME.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
