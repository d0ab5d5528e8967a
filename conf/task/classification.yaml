_target_: workbench.tasks.Classification
label_smoothing: 0.0
