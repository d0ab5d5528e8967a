_target_: workbench.methods.TopKAST
explore: 0.3
decay: 1.0e-4
