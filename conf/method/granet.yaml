_target_: workbench.methods.GraNet
drop_fraction: 0.5
last_drop_fraction: 0.005
