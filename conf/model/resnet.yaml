_target_: workbench.models.ResNet
widths: [16, 32, 64]
depth: 3
