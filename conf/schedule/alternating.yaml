_target_: workbench.schedules.Alternating
sparse: 0.05
dense: 0.05
last_dense: 0.1
last_sparse: 0.15
warmup: 0.1
refresh_every: null
dense_finish: 0
