_target_: workbench.methods.SynFlow
rounds: 100
