format: 1
common: >
  +exp=fashion_2to4 trainer.progress=false wandb.mode=disabled
  trainer.precision=fp32 backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  dense: method=dense
  SR-STE: method=sr_ste
  fixed mask: method=magnitude
seeds: [0, 1, 2]
compare: {metric: test/accuracy, against: [dense]}
figure:
  - {x: speed/vs_dense, y: test/accuracy}
tiny: model.hidden=[16,8] trainer.steps=2 trainer.batch_size=64
