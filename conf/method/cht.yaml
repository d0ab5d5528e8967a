_target_: workbench.methods.CHT
drop_fraction: 0.3
sample: true
