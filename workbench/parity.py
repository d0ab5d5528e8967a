"""Checks the back ends against stock torch: `python -m workbench.parity`. See docs/parity.md."""

from workbench._command import run_and_exit
from workbench.parity_checks.check import check
from workbench.parity_checks.command import parity_command
from workbench.parity_checks.compare import ParityError

__all__ = ["ParityError", "check"]

if __name__ == "__main__":
    run_and_exit(parity_command)
