_target_: workbench.lr_schedules.Cosine
warmup: 0.05
final: 0.0
