_target_: workbench.methods.ALPS
rho: 0.1
iterations: 300
refinements: 10
damping: 0.01
