_target_: workbench.methods.SET
drop_fraction: 0.3
drop: magnitude
grow: random
