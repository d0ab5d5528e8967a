_target_: workbench.methods.GMP
score: magnitude
