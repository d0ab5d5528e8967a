_target_: workbench.methods.STEP
earliest: 0.1
latest: 0.5
mvue: false
score: magnitude
