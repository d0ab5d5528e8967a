_target_: workbench.methods.AST
mvue: false
score: magnitude
decay: 6.0e-5
ramp: 0.25
