_target_: workbench.schedules.Rounds
rate: 0.2
warmup: 0
refresh_every: null
dense_finish: 0
