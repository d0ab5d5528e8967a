_target_: workbench.methods.ASP
score: magnitude
