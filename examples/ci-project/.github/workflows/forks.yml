# tools/forkguard is a copy of forkguard, such as a submodule. pyproject.toml has the settings.
name: forks
on: [push, pull_request]
permissions:
  contents: read

jobs:
  one-command:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - name: Install
        run: sudo apt-get update && sudo apt-get install -y openmpi-bin && pip install mpi4py torch
      - uses: ./tools/forkguard
        with:
          run: mpirun --oversubscribe -n 2 python train.py

  later-steps:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - name: Install
        run: sudo apt-get update && sudo apt-get install -y openmpi-bin && pip install mpi4py torch
      - uses: ./tools/forkguard
        with:
          phase: guard
      - run: mpirun --oversubscribe -n 2 python train.py
      - uses: ./tools/forkguard
        if: ${{ !cancelled() }}
        with:
          phase: report
