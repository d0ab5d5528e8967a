_target_: workbench.methods.RIA
power: 0.5
