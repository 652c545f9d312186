# JupyterLab with lensvllm, for reading traces. docs/install.md adds an engine with one command.
name: lensvllm
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - jupyterlab>=4.2
  - pip
  - pip:
      - uv
      - -e .
