_target_: workbench.models.MLP
hidden: [512, 512]
dropout: 0.0
