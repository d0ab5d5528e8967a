_target_: workbench.methods.IMP
rate: 0.2
rewind: 0
score: magnitude
