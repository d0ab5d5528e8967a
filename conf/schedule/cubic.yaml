_target_: workbench.schedules.Cubic
end: 0.75
initial: 0.0
warmup: 0
refresh_every: null
dense_finish: 0
