_target_: workbench.models.CNN
widths: [32, 64, 128]
