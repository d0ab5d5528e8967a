_target_: workbench.methods.SRSTE
decay: 2.0e-4
mvue: false
score: magnitude
