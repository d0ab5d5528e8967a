_target_: workbench.methods.SSTE
mvue: false
score: magnitude
