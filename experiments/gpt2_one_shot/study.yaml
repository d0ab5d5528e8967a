format: 1
common: >
  +exp=gpt2_2to4 data.eval_windows=32 trainer.calibration_batches=8 trainer.eval_before=false
  trainer.snapshot_megabytes=30 trainer.progress=false wandb.mode=disabled
  backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib hydra.launcher.n_jobs=2
arms:
  SparseGPT: method=sparsegpt
  Wanda: method=wanda
  magnitude: method=magnitude
  dense: method=dense
seeds: [0] # nothing is trained: a seed only picks the calibration text
figure:
  - {x: arm, y: test/perplexity, y_scale: log, level: dense}
tiny: >
  model.pretrained=false +model.n_layer=1 +model.n_embd=16 +model.n_head=2
  data.context=16 data.eval_windows=2 trainer.calibration_batches=1
