# A W&B Sweep over SR-STE's decay and the learning rate. See docs/sweeps.md.
name: sr_ste_decay
project: sparse-workbench
program: workbench.run
method: bayes
run_cap: 20
metric:
  name: eval/accuracy
  goal: maximize
parameters:
  pattern:
    values: ["2:4", "2:4t"] # in quotes, or YAML reads 2:4 as the number 124
  method.decay:
    distribution: log_uniform_values
    min: 1.0e-5
    max: 1.0e-2
  optimizer.lr:
    distribution: log_uniform_values
    min: 3.0e-4
    max: 1.0e-2
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - +exp=quickstart
  - ${args_no_hyphens}
