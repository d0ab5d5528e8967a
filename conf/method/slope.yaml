_target_: workbench.methods.SLoPe
adapter_rank: 0
adapter_steps: 0.01
mvue: false
