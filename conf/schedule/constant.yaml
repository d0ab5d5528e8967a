_target_: workbench.schedules.Constant
warmup: 0
refresh_every: 1
dense_finish: 0
