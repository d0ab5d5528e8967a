"""The cases behind `python -m workbench.bench`. Private."""
