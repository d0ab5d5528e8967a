# From the checkout: conda env create -f environment.yml && conda activate sparse-workbench
name: sparse-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch>=2.11
  - cxx-compiler
  - hydra-core>=1.3.2,<1.4
  - jupyterlab>=4
  - ipywidgets>=8
  - anywidget
  - matplotlib-base
  - numpy
  - pandas
  - pillow
  - plotly>=6
  - safetensors
  - scipy
  - tqdm
  - pip
  - pip:
      - wandb>=0.32  # conda's solver would pick a far older one, or lower torch
      - -e .[dashboard,sweeps]
