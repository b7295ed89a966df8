import multiprocessing
import subprocess

with multiprocessing.get_context("fork").Pool(2) as pool:
    total = sum(pool.starmap(pow, [(n, 2) for n in range(10)]))
print(total, subprocess.getoutput("echo from a shell"))
