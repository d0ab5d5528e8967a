_target_: workbench.models.ViT
patch: 4
width: 128
depth: 4
heads: 4
