_target_: workbench.methods.Wanda
