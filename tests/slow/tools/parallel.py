from joblib import Parallel, delayed

for backend in "loky", "threading", "multiprocessing":
    print(backend, sum(Parallel(2, backend=backend)(delayed(pow)(n, 2) for n in range(10))))
