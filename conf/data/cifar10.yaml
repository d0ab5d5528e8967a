_target_: workbench.data.CIFAR10
root: null
augment: true
