_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
weight_decay: 5.0e-5
