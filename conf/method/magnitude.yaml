_target_: workbench.methods.Magnitude
score: magnitude
