"""An MPI job that starts its workers after MPI. docs/guide.md walks through it."""

import multiprocessing

from mpi4py import MPI


def main() -> None:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        total = sum(pool.map(abs, range(-5, 5)))
        pool.close()
        pool.join()
    total = MPI.COMM_WORLD.allreduce(total)
    if MPI.COMM_WORLD.rank == 0:
        print("total:", total)


if __name__ == "__main__":
    main()
