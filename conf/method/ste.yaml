_target_: workbench.methods.STE
mvue: false
score: magnitude
