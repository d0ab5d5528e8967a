_target_: workbench.methods.ProxSparse
steps: null
lr: 1.0e-4
strength: 0.25
anchor: 0.0
