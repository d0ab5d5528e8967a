format: 1
common: >
  +exp=quickstart pattern=1:8 model.width=64 trainer.steps=1500 trainer.batch_size=8
  data.eval_windows=128 trainer.eval_every=0.1 trainer.log_every=0.05 trainer.checkpoint_every=1.0
  trainer.precision=fp32 trainer.compare_dense=false trainer.progress=false wandb.mode=disabled
  backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  # A model with no weights to spare.
  dense: method=dense
  STE: method=ste
  SR-STE: method=sr_ste method.decay=0.002,0.02
  S-STE: method=s_ste
  # A model wide enough for 2:4 to save time. These arms keep the quick start's learning rate.
  wide dense: >
    method=dense pattern=2:4t
    model.width=256 trainer.steps=300 trainer.batch_size=32 optimizer.lr=0.002
  wide SR-STE: >
    method=sr_ste pattern=2:4t
    model.width=256 trainer.steps=300 trainer.batch_size=32 optimizer.lr=0.002
  wide S-STE: >
    method=s_ste pattern=2:4
    model.width=256 trainer.steps=300 trainer.batch_size=32 optimizer.lr=0.002
  # The recipe of Hu et al. 2024: masks move every 40 steps, and the last sixth is dense.
  wide MVUE: >
    method=sr_ste pattern=2:4t method.mvue=true schedule.refresh_every=40 schedule.dense_finish=0.1667
    model.width=256 trainer.steps=300 trainer.batch_size=32 optimizer.lr=0.002
  wide static: >
    method=static pattern=2:4t
    model.width=256 trainer.steps=300 trainer.batch_size=32 optimizer.lr=0.002
seeds: [0, 1, 2]
tune:
  over: optimizer.lr=0.005,0.01
  minimise: eval/loss
  widen: 1
compare: {metric: [test/loss, seconds], over_time: mask/flip_rate, against: [STE, wide dense]}
figure:
  - {title: "64 wide, 1:8", x: step, y: eval/loss, y_range: [1.85, 2.6], arms: [dense, STE, SR-STE, S-STE]}
  - {title: flips in one step, x: step, y: mask/flip_rate, arms: [dense, STE, SR-STE, S-STE]}
  - title: 256 wide, 2:4
    x: seconds
    y: eval/loss
    y_range: [2.0, 2.8]
    arms: [wide dense, wide SR-STE, wide S-STE, wide MVUE, wide static]
tiny: model.width=16 model.depth=1 data.context=8 data.eval_windows=4 trainer.steps=6 optimizer.lr=0.01
