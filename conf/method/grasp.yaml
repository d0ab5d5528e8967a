_target_: workbench.methods.GraSP
temperature: 200.0
