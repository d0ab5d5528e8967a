_target_: workbench.schedules.StepDown
end: 0.75
warmup: 0
refresh_every: null
dense_finish: 0
