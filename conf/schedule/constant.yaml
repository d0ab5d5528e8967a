_target_: workbench.schedules.Constant
warmup: 0
refresh_every: null
dense_finish: 0
