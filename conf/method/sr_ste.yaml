_target_: workbench.methods.SRSTE
decay: 2.0e-4
