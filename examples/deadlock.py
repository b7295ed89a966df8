"""A worker that hangs, because a fork does not copy threads. It needs nothing installed.

forkguard run python examples/deadlock.py
"""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

readers = ThreadPoolExecutor(max_workers=2)


def load(shards: range) -> None:
    list(readers.map(time.sleep, [0.1 for _ in shards]))


def main() -> None:
    list(readers.map(time.sleep, [0.1, 0.1]))
    worker = multiprocessing.get_context("fork").Process(target=load, args=(range(4),))
    worker.start()
    print("waiting 15 seconds for the worker", flush=True)
    worker.join(timeout=15)
    worker.terminate()


if __name__ == "__main__":
    main()
