_target_: workbench.methods.ACDC
reset_optimizer: true
score: magnitude
