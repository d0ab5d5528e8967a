_target_: workbench.tasks.NextToken
label_smoothing: 0.0
