_target_: workbench.models.GPT
width: 256
depth: 2
heads: 4
activation: gelu
