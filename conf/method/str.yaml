_target_: workbench.methods.STR
initial: -5.0
decay: null
