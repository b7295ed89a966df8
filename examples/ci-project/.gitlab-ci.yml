# tools/forkguard is a copy of forkguard, such as a submodule.
forks:
  image: python:3.12
  variables:
    FORKGUARD_ASSUME: efa
    FORKGUARD_FAIL_ON: warning
    GIT_SUBMODULE_STRATEGY: normal
    OMPI_ALLOW_RUN_AS_ROOT: "1"
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: "1"
  before_script:
    - apt-get update && apt-get install -y openmpi-bin
    - pip install mpi4py torch ./tools/forkguard
  script:
    - forkguard run --out records -- mpirun --oversubscribe -n 2 python train.py
  # This runs after a failure too.
  after_script:
    - forkguard report records --format junit > forkguard.xml
  artifacts:
    when: always
    reports:
      junit: forkguard.xml
