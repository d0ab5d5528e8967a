format: 1
common: >
  +exp=fashion_dense model.hidden=[300,100] model.dropout=0 task.label_smoothing=0
  optimizer.weight_decay=0 pattern=unstructured allocation=uniform
  trainer.steps=1200 trainer.batch_size=128 trainer.eval_every=1.0 trainer.checkpoint_every=1.0
  trainer.compare_dense=false trainer.progress=false wandb.mode=disabled
  trainer.precision=fp32 backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  dense: method=dense sparsity=0
  # 16 rounds of 1,200 steps, with a snapshot of each round's masks.
  search: method=imp sparsity=0.964 trainer.steps=19200 trainer.snapshot_every=0.0625 optimizer.lr=0.0012
  # The masks after 3, 5, 7, 9, 12 and 15 prunings. The search's own seed gives its initial weights.
  rewound: >
    method=magnitude init_with=masks
    init_from=$search@0.1875,$search@0.3125,$search@0.4375,$search@0.5625,$search@0.75,$search@0.9375
  re-initialised: >
    method=magnitude init_with=masks seed=10$seed
    init_from=$search@0.1875,$search@0.3125,$search@0.4375,$search@0.5625,$search@0.75,$search@0.9375
seeds: [0, 1, 2]
tune:
  over: optimizer.lr=0.004,0.012
  maximise: eval/accuracy
  widen: 2
compare: {metric: test/accuracy, against: [re-initialised, dense]}
figure:
  - {x: mask/sparsity, y: test/accuracy, x_scale: logit, arms: [rewound, re-initialised], level: dense}
tiny: model.hidden=[16,8] trainer.steps=16 trainer.log_every=1.0 optimizer.lr=0.004
