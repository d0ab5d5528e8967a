"""Each case on each target that this machine has, held to the table in the docs."""

import pytest

from tests.processes import CHECKOUT
from workbench.native import parity_build
from workbench.parity_checks import program, table
from workbench.parity_checks.cases import CASES
from workbench.parity_checks.command import COLUMNS, entry, uncovered
from workbench.parity_checks.targets import targets

DOCUMENTED = table.parse((CHECKOUT / "docs/parity.md").read_text())


@pytest.mark.parametrize("target", targets()[0], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_parity(case, target):
    assert DOCUMENTED[case.layer][target.backend] in (entry(case, target), table.NOT_RUN)


def test_python_against_cpp():
    reasons = [(case, program.why_not(case)) for case in CASES]
    fitting = [case for case, reason in reasons if not reason]
    assert 0 < program.run_program([parity_build.for_cpu()], fitting) <= 1
    for case, reason in reasons:
        assert DOCUMENTED[case.layer]["cpp"] == (table.unsupported(reason) if reason else "passed")


def test_the_table_has_every_layer_and_every_layer_has_a_case():
    assert list(DOCUMENTED) == list(dict.fromkeys(case.layer for case in CASES))
    assert all(tuple(row) == COLUMNS for row in DOCUMENTED.values())
    assert table.NOT_RUN not in {row[name] for row in DOCUMENTED.values() for name in COLUMNS[:2]}
    assert uncovered(CASES) == [] and len({case.name for case in CASES}) == len(CASES)
