_target_: workbench.methods.Movement
lr: 0.01
