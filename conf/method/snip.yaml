_target_: workbench.methods.SNIP
