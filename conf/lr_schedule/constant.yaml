_target_: workbench.lr_schedules.Constant
warmup: 0
