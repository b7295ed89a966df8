"""Packages that start processes, or run their callers' code, on their callers' behalf.

A finding points at the line that called one of these, never at a line inside it. The shim
(csrc/stacks/python/authorship.c) and `explain` both read this list.
"""

FRAMEWORKS = """
    _pytest absl accelerate anyio billiard click cloudpickle coverage cpuinfo cupy dask datasets
    debugpy decorator deepspeed dill distributed eventlet execnet fire forkguard gevent git
    horovod hydra ipykernel ipykernel_launcher IPython jax joblib jupyter_client keras lightning
    lightning_fabric lightning_utilities loky matplotlib mlflow mpi4py multiprocess mxnet
    nest_asyncio numba numpy pandas pathos pebble pexpect pkg_resources pluggy psutil ptyprocess
    pytest pytorch_lightning ray scipy setuptools sh six sklearn tensorboard tensorflow
    tensorflow_datasets tensorflow_estimator tf_keras torch torchaudio torchdata torchmetrics
    torchtext torchvision tornado tqdm traitlets transformers triton typer wandb wrapt xdist
""".split()  # noqa: SIM905
