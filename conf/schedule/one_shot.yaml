_target_: workbench.schedules.OneShot
at: 0.5
warmup: 0
refresh_every: null
dense_finish: 0
