format: 1
common: >
  +exp=fashion_dense model.hidden=[300,100] model.dropout=0 task.label_smoothing=0 optimizer=sgd
  pattern=unstructured sparsity=0.9,0.99 allocation=erk
  trainer.steps=1200 trainer.batch_size=256 trainer.eval_every=1.0 trainer.checkpoint_every=1.0
  trainer.log_every=1.0 trainer.snapshot_every=1.0 trainer.precision=fp32
  trainer.compare_dense=false trainer.progress=false wandb.mode=disabled
  backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  dense: method=dense sparsity=0 allocation=uniform
  static: method=static sparsity=0.9,0.98,0.99
  # The next four move their masks as the RigL paper does: every 100 steps, less and less, until
  # three quarters of the run.
  SET: method=set schedule=cosine schedule.refresh_every=100 sparsity=0.9,0.98,0.99
  RigL: method=rigl schedule.refresh_every=100 sparsity=0.9,0.98,0.99
  SRigL: method=srigl schedule.refresh_every=100 pattern=fan_in
  CHT: method=cht schedule.refresh_every=100
  MEST: method=mest
  # The rest need dense weights, or begin dense.
  Top-KAST: method=top_kast
  movement: method=movement
  GMP: method=gmp
  GraNet: method=granet allocation=global
  # STR has no target. Its learning rate sets its sparsity too, so tuning would choose the densest.
  STR: method=str sparsity=null allocation=auto method.decay=0.007,0.02 optimizer.lr=0.15
seeds: [0, 1, 2]
tune:
  over: optimizer.lr=0.15,0.3
  maximise: eval/accuracy
  widen: 2
compare: {metric: test/accuracy, against: [static, GMP]}
figure:
  - title: sparse from the start
    x: sparsity
    y: test/accuracy
    x_scale: logit
    level: dense
    arms: [static, SET, RigL, SRigL, CHT, MEST]
  - title: with dense weights at first
    x: mask/sparsity
    y: test/accuracy
    x_scale: logit
    level: dense
    arms: [static, Top-KAST, movement, GMP, GraNet, STR]
  - title: of 400 neurons
    x: sparsity
    y: mask/dead_neurons
    x_scale: logit
    arms: [static, SET, RigL, SRigL, CHT, MEST]
tiny: model.hidden=[64,8] trainer.steps=40 optimizer.lr=0.1
