"""Trains from a Hydra config: `python -m workbench.run +exp=...`. See docs/configuration.md."""

from workbench._command import run_and_exit
from workbench.training.cli import run_command

if __name__ == "__main__":
    run_and_exit(run_command)
