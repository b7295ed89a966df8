"""An ordinary script that forks in places you might not expect. It needs nothing installed.

forkguard run -v python examples/who_forks.py
"""

import multiprocessing
import os
import subprocess


def square(number: int) -> int:
    return number * number


def main() -> None:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print("sum of squares:", sum(pool.map(square, range(10))))

    # From Python 3.10 the first call does not fork. The second does, because of preexec_fn.
    subprocess.run(["true"], check=True)
    subprocess.run(["true"], check=True, preexec_fn=os.setsid)


if __name__ == "__main__":
    main()
