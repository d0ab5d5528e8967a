_target_: workbench.methods.BiMask
decay: 2.0e-4
permute_every: 100
candidates: 100
mvue: false
score: magnitude
