_target_: workbench.methods.Static
