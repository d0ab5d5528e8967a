_target_: workbench.methods.Decaying
shape: linear
duration: 0.75
mvue: false
score: magnitude
