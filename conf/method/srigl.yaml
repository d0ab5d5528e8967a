_target_: workbench.methods.SRigL
drop_fraction: 0.3
drop: magnitude
grow: gradient
min_salient: 0.3
