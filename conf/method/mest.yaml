_target_: workbench.methods.MEST
drop_fraction: 0.2
gradient_weight: 0.01
soft: false
