_target_: workbench.methods.MaskLLM
steps: null
lr: 5.0e-4
kappa: [100.0, 500.0]
tau: [4.0, 0.05]
prior: 3.0
regularisation: 1.0e-5
