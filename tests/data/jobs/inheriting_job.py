"""Prints what workers inherit. With the argument `fabric`, libfabric is started first."""

import abc
import collections
import ctypes
import dataclasses
import enum
import functools
import logging
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
import typing
from concurrent.futures import ProcessPoolExecutor

print("main runs")
STAGE = "before the fabric"
if "fabric" in sys.argv:
    providers = ctypes.byref(ctypes.c_void_p())
    ctypes.CDLL("libfabric.so.1").fi_getinfo(
        0x10005, None, None, ctypes.c_uint64(0), None, providers
    )
fork = multiprocessing.get_context("fork")
T = typing.TypeVar("T")
Pair = collections.namedtuple("Pair", "left right")
SUBCLASSES = []


class Colour(enum.IntEnum):
    RED = 1
    BLUE = 2


class Shape(abc.ABC, typing.Generic[T]):
    def __init_subclass__(cls, sides, **options):
        super().__init_subclass__(**options)
        SUBCLASSES.append(sides)

    @abc.abstractmethod
    def area(self): ...

    def describe(self):
        return "shape"


@dataclasses.dataclass
class Square(Shape[int], sides=4):
    side: int
    colour: Colour = Colour.RED
    tags: typing.List[str] = dataclasses.field(default_factory=list)

    @property
    def area(self):
        return self.side**2

    def describe(self):
        return f"square {super().describe()}"


class Slotted:
    __slots__ = ("value",)


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_int))


class TaskError(Exception):
    pass


@functools.lru_cache(maxsize=None)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def stage(_=None):
    return STAGE


def grow(square):
    facts = square.area, square.describe(), dataclasses.asdict(square), SUBCLASSES, fibonacci(20)
    return Square(square.side + 1, Colour(2)), Pair(facts, SLOTTED.value)


def fail():
    raise TaskError("from a worker")


def initialize(value):
    global STAGE
    STAGE = value


def run(target, *arguments):
    process = fork.Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def globals_and_classes():
    global STAGE, SLOTTED
    SLOTTED = Slotted()
    SLOTTED.value = 7
    for STAGE in ("first pool", "second pool"):  # noqa: B007
        with fork.Pool(2) as pool:
            print(pool.map(stage, range(2)))
    with fork.Pool(1, maxtasksperchild=1) as pool:
        square, pair = pool.apply(grow, [Square(3)])
        print(square, type(square) is Square, square.colour is Colour.BLUE, pair)
        try:
            pool.apply(fail)
        except TaskError as error:
            print("caught", error)
        print(len({pool.apply(os.getpid) for _ in range(3)}), "workers in turn")
    with ProcessPoolExecutor(2, fork, initialize, ["initialized"]) as executor:
        print(list(executor.map(stage, range(2))))
    offset = 5
    run(lambda: print("closure", offset, STAGE))
    run(lambda table: print("one object", table is SUBCLASSES), SUBCLASSES)


COUNTER, LOCK, QUEUE = fork.Value("i", 0), fork.Lock(), fork.Queue()
THREAD_LOCK = threading.Lock()


def count(array, point, end, shared, event):
    event.wait()
    for _ in range(500):
        with LOCK, THREAD_LOCK:
            COUNTER.value += 1
    array[1] = 2.5
    point.y = 9
    end.send("piped")
    shared["key"] = "managed"
    QUEUE.put(Pair(1, 2))


def shared_objects():
    array, point = fork.Array("d", 2), fork.Value(Point, 1, 2)
    (ours, theirs), event = fork.Pipe(), fork.Event()
    with fork.Manager() as manager:
        shared = manager.dict()
        arguments = array, point, theirs, shared, event
        processes = [fork.Process(target=count, args=arguments) for _ in range(2)]
        for process in processes:
            process.start()
        event.set()
        print(QUEUE.get(), QUEUE.get(), ours.recv())
        for process in processes:
            process.join()
        print(COUNTER.value, array[:], point.y, dict(shared))
    with open("mapped", "w+b") as file:
        file.truncate(10)
        memory = mmap.mmap(file.fileno(), 10)
    run(lambda: memory.write(b"written"))
    print(memory[:7])


def surroundings():
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")
    os.environ["LATE"] = "set"
    sys.path.append("/late")
    sys.argv.append("late")
    os.umask(0o27)
    logging.basicConfig(stream=sys.stdout, level="INFO", format="logged %(message)s")
    run(lambda: print(os.getcwd()[-9:], os.getenv("LATE"), sys.path[-1], sys.argv[-1], os.umask(0)))
    run(lambda: logging.getLogger("job").info("by a worker"))
    reader, writer = os.pipe()
    run(os.write, writer, b"a bare descriptor")
    print(os.read(reader, 100))
    with open("out", "w") as sys.stdout:
        run(print, "redirected")
    sys.stdout = sys.__stdout__
    with open("out") as file:
        run(lambda: print(file.read().strip()))


def endings():
    print(run(sys.exit, 3), run(os._exit, 4), run(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    sleeper = fork.Process(target=time.sleep, args=[60])
    sleeper.start()
    sleeper.join(0.01)
    print(sleeper.is_alive(), sleeper.exitcode)
    sleeper.kill()
    sleeper.join()
    print(sleeper.exitcode)
    run(lambda: print("nested", run(sys.exit, 5)))
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(6))
    print(run(lambda: os.kill(os.getpid(), signal.SIGUSR1)))
    fork.Process(target=time.sleep, args=[600], daemon=True).start()


globals_and_classes()
shared_objects()
surroundings()
endings()
