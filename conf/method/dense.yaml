_target_: workbench.methods.Dense
