_target_: workbench.methods.SparseGPT
damping: 0.01
block_size: 128
