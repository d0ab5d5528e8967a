name: smoke
pattern: 2:4t
sparsity: null
algorithm: null
allocation: uniform
layers: null
exclude: auto
backend: masked
seed: 0
out: format-1
trainer:
  steps: 6
  batch_size: 4
  clip_norm: null
  calibration_batches: 8
  device: cpu
  precision: auto
  threads: null
  log_every: 1
  eval_every: 0.5
  snapshot_every: 3
  snapshots_kept: 100
  snapshot_megabytes: 500
  checkpoint_every: 0.5
  compare_dense: false
  progress: false
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
  tags: null
  media: true
  artifact: false
model:
  _target_: workbench.models.GPT
  width: 8
  depth: 1
  heads: 2
  activation: gelu
data:
  _target_: workbench.data.PythonSource
  context: 4
  eval_windows: 4
  root: text
task:
  _target_: workbench.tasks.NextToken
  label_smoothing: 0.0
method:
  _target_: workbench.methods.SRSTE
  decay: 0.0002
  mvue: false
  score: magnitude
schedule:
  _target_: workbench.schedules.Constant
  warmup: 0
  refresh_every: 1
  dense_finish: 0
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9
  weight_decay: 5.0e-05
lr_schedule:
  _target_: workbench.lr_schedules.Cosine
  warmup: 0.05
  final: 0.0
