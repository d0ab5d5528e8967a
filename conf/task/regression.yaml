_target_: workbench.tasks.Regression
loss: mse
