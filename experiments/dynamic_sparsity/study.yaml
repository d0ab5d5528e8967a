format: 1
common: >
  +exp=fashion_dense model.hidden=[300,100] model.dropout=0 task.label_smoothing=0 optimizer=sgd
  pattern=unstructured sparsity=0.9,0.95,0.98 allocation=uniform,erk
  trainer.steps=1200 trainer.batch_size=256 trainer.eval_every=1.0 trainer.checkpoint_every=1.0
  trainer.compare_dense=false trainer.progress=false wandb.mode=disabled
  backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  dense: method=dense sparsity=0 allocation=uniform
  static: method=static
  # All three move their masks alike: every 25 steps, less and less, until three quarters of the run.
  SET: method=set schedule=cosine schedule.refresh_every=25
  RigL: method=rigl schedule=cosine schedule.refresh_every=25
  SRigL: method=srigl schedule=cosine schedule.refresh_every=25 pattern=fan_in
  GMP: method=gmp
seeds: [0, 1, 2]
tune:
  over: optimizer.lr=0.03,0.1,0.3
  maximise: eval/accuracy
figure:
  - {title: uniform, where: {allocation: uniform}, x: sparsity, y: test/accuracy, x_scale: logit, level: dense}
  - {title: ERK, where: {allocation: erk}, x: sparsity, y: test/accuracy, x_scale: logit, level: dense}
  - title: uniform, of 400 neurons
    where: {allocation: uniform}
    x: sparsity
    y: mask/dead_neurons
    x_scale: logit
    arms: [static, SET, RigL, SRigL, GMP]
tiny: model.hidden=[16,8] trainer.steps=40 trainer.log_every=1.0 sparsity=0.9 optimizer.lr=0.1
