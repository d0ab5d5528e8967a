"""`python -m workbench.study`: named sweeps, tuned alike, with their results and a figure."""
