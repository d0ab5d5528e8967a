_target_: workbench.methods.Magnitude
