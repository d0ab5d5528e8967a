format: 1
common: >
  +exp=quickstart model.width=128 pattern=2:4 trainer.steps=800 trainer.batch_size=16
  data.eval_windows=128 trainer.eval_every=0.1 trainer.log_every=0.05 trainer.checkpoint_every=1.0
  trainer.compare_dense=false trainer.progress=false wandb.mode=disabled
  backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  dense: method=dense
  half width: method=dense model.width=64
  one-shot: method=magnitude init_from=$dense trainer.steps=0 optimizer.lr=0
  ASP: method=asp
  STE: method=ste
  SR-STE: method=sr_ste method.decay=0.0002,0.002,0.02
  S-STE: method=s_ste
  # The recipe of Hu et al. 2024: masks move every 40 steps, and the last sixth is dense.
  2:4t, MVUE, dense finish: >
    method=sr_ste pattern=2:4t method.mvue=true schedule.refresh_every=40 schedule.dense_finish=0.1667
seeds: [0, 1, 2]
tune:
  over: optimizer.lr=0.0015,0.003 # at 0.01 most runs stall near a loss of 2.4, and some seeds do not
  minimise: eval/loss
figure:
  - {title: against steps, x: step, y: eval/loss, y_range: [1.9, 2.6]}
  - {title: against wall-clock time, x: seconds, y: eval/loss, y_range: [1.9, 2.6]}
  - {title: flips in one step, x: step, y: mask/flip_rate, arms: [dense, STE, SR-STE, S-STE]}
tiny: model.width=16 model.depth=1 data.context=8 data.eval_windows=4 trainer.steps=6 optimizer.lr=0.01
