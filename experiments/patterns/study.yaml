format: 1
common: >
  +exp=quickstart method=magnitude init_from=$trained trainer.steps=40 trainer.batch_size=16
  optimizer.lr=0.0005 lr_schedule.warmup=0.1
  data.eval_windows=128 trainer.eval_before=true trainer.eval_every=1.0 trainer.log_every=0.25
  trainer.checkpoint_every=1.0 trainer.progress=false wandb.mode=disabled
  trainer.precision=fp32 backend=cpu trainer.device=cpu trainer.threads=1 hydra/launcher=joblib
arms:
  trained: method=dense init_from=null trainer.steps=500 optimizer.lr=0.001 trainer.compare_dense=false
  dense: method=dense
  unstructured: pattern=unstructured sparsity=0.5
  "4:8": pattern=4:8
  4:8 permuted: pattern=4:8 permute=true
  "2:4": pattern=2:4
  2:4 permuted: pattern=2:4 permute=true
  2:4t: pattern=2:4t algorithm=best
  2:4t permuted: pattern=2:4t algorithm=best permute=true
  block:4x4: pattern=block:4x4 sparsity=0.5
  channel: pattern=channel sparsity=0.5
seeds: [0, 1, 2]
compare: {metric: test/accuracy, against: [dense, "4:8", "2:4", 2:4t]}
figure:
  - {title: just pruned, x: speed/vs_dense, y: pruned/accuracy}
  - {title: after 40 more steps, x: speed/vs_dense, y: test/accuracy}
tiny: model.width=16 model.depth=1 data.context=8 data.eval_windows=4 trainer.steps=2 trainer.batch_size=2
