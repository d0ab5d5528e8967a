_target_: workbench.methods.RigL
drop_fraction: 0.3
drop: magnitude
grow: gradient
