format: 1
common: >
  +exp=gpt2_2to4 model.name=openai-community/gpt2,HuggingFaceTB/SmolLM2-135M-Instruct
  data.eval_windows=1 +data.test_windows=16
  trainer.batch_size=1 trainer.calibration_batches=16 trainer.eval_before=false
  trainer.precision=fp32 trainer.snapshot_megabytes=30 trainer.progress=false wandb.mode=disabled
  backend=masked trainer.device=cpu trainer.threads=1 hydra/launcher=joblib hydra.launcher.n_jobs=2
arms:
  ALPS: method=alps
  SparseGPT: method=sparsegpt
  SparseGPT 70%: method=sparsegpt pattern=unstructured sparsity=0.7
  SparseGPT 70%, OWL: method=sparsegpt pattern=unstructured sparsity=0.7 allocation=owl
  RIA: method=ria
  RIA 70%: method=ria pattern=unstructured sparsity=0.7
  Wanda: method=wanda
  Wanda 70%: method=wanda pattern=unstructured sparsity=0.7
  Wanda 70%, OWL: method=wanda pattern=unstructured sparsity=0.7 allocation=owl
  magnitude: method=magnitude
  dense: method=dense
seeds: [0] # nothing is trained: a seed only picks the calibration text
compare: {metric: test/loss, against: [SparseGPT, SparseGPT 70%, Wanda, Wanda 70%]}
figure:
  - {title: GPT-2, where: {model.name: openai-community/gpt2}, x: arm, y: test/perplexity, y_scale: log, level: dense}
  - title: SmolLM2
    where: {model.name: HuggingFaceTB/SmolLM2-135M-Instruct}
    x: arm
    y: test/perplexity
    y_scale: log
    level: dense
tiny: >
  model.name=openai-community/gpt2 model.pretrained=false +model.n_layer=1 +model.n_embd=16 +model.n_head=2
  data.context=16 +data.test_windows=2 trainer.calibration_batches=1
