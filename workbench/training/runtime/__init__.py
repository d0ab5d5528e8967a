"""The machine that a run is on: devices, processes, memory, signals and random generators."""
