_target_: workbench.methods.STE
