format: 1
common: >
  +exp=fashion_dense model.hidden=[300,100] model.dropout=0 task.label_smoothing=0
  pattern=unstructured sparsity=0.9,0.98,0.995,0.999 allocation=global exclude=null
  trainer.steps=800 trainer.batch_size=256 trainer.eval_every=1.0 trainer.checkpoint_every=1.0
  trainer.compare_dense=false trainer.progress=false wandb.mode=disabled
  trainer.precision=fp32 backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  dense: method=dense sparsity=0
  random: method=static
  magnitude: method=magnitude
  SNIP: method=snip
  GraSP: method=grasp
  SynFlow: method=synflow
seeds: [0, 1, 2]
tune:
  over: optimizer.lr=0.01,0.03
  maximise: eval/accuracy
  widen: 2
compare: {metric: test/accuracy, against: [SNIP, dense]}
figure:
  - {title: accuracy, x: sparsity, y: test/accuracy, x_scale: logit, level: dense}
  - title: layers with no weight left, of three
    x: sparsity
    y: mask/collapsed_layers
    x_scale: logit
    arms: [random, magnitude, SNIP, GraSP, SynFlow]
tiny: model.hidden=[16,8] trainer.steps=4 sparsity=0.5 optimizer.lr=0.01
