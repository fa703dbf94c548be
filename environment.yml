# From the repository's root: micromamba create -f environment.yml
name: kernellib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - make
  - jupyterlab>=4
  - matplotlib-base>=3.8
  - nbconvert>=7.16.5
  - numpy
  - papermill>=2.6
  - pytest
  # torch, Triton and CuTe DSL come from PyPI, where they are built against each other's CUDA libraries.
  - pip:
      - --editable .[dev]
