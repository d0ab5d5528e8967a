_target_: workbench.tasks.Distillation
teacher: null
alpha: 0.5
temperature: 2.0
