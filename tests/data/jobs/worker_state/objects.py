"""The job's own objects: fork hooks, open files, buffers, sets, caches and pickling hooks."""

import abc
import array
import collections
import contextvars
import ctypes
import functools
import io
import itertools
import mmap
import multiprocessing.util
import os
import random
import socket
import sqlite3
import sys
import tempfile
import threading
import weakref

from probing import fork, in_worker, run_probes, start_server

EVENTS = []
os.register_at_fork(before=lambda: EVENTS.append("early before"))
os.register_at_fork(after_in_child=lambda: EVENTS.append("early child"))
start_server("after-import")
ROWS = "".join(f"{row:06},é\r\n" for row in range(3000))


def probe_fork_hooks_run_once_and_in_order():
    os.register_at_fork(
        before=lambda: EVENTS.append("before"),
        after_in_parent=lambda: EVENTS.append("parent"),
        after_in_child=lambda: EVENTS.append("child"),
    )
    return in_worker(lambda: EVENTS), EVENTS


def probe_fork_hooks_reseed():
    generator, lock = random.Random(1), threading.Lock()

    def in_child():
        lock.release()
        generator.seed()

    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=in_child)
    return len({in_worker(generator.random) for _ in range(3)})


def probe_fork_hooks_in_a_workers_child():
    return in_worker(lambda: in_worker(lambda: EVENTS.count("early child")))


def probe_register_after_fork():
    class Client:
        starts = 0

    def restart(client):
        client.starts += 1
        EVENTS.append("restarted")

    used, unused = Client(), Client()
    multiprocessing.util.register_after_fork(used, restart)
    multiprocessing.util.register_after_fork(unused, restart)
    return in_worker(lambda: (used.starts, EVENTS.count("restarted")))


def half_read(file):
    with file:
        file.readline()
        rest = in_worker(lambda: list(file))
        return len(rest), rest[:1], rest[-1:]


def pipe_of_rows(*mode, **options):
    reader, writer = os.pipe()
    os.write(writer, ROWS.encode())
    os.close(writer)
    return open(reader, *mode, **options)


def probe_half_read_pipes():
    return half_read(pipe_of_rows("rb")), half_read(pipe_of_rows(newline=""))


def probe_half_read_files():
    found = []
    for encoding in ("utf-8", "utf-16"):
        with open("rows", "w", encoding=encoding, newline="") as file:
            file.write(ROWS.replace("é", "éé€"))
        with open("rows", encoding=encoding) as file:
            next(file)
            found.append(in_worker(lambda file=file: hash(len(file.read()))))
        found.append(half_read(open("rows", "r+", encoding=encoding)))  # noqa: SIM115
    return found


def probe_unwritten_rows():
    with tempfile.TemporaryFile("w+") as file, open("log", "a+") as log:
        file.write("pending\n")
        log.truncate(0), log.write("one\ntwo\n"), log.seek(4)
        return in_worker(lambda: (file.seek(0), file.read(), log.read(), log.name))


def probe_other_streams():
    text = io.TextIOWrapper(io.BytesIO(b"a\nb\n"))
    text.readline()
    with open(os.devnull) as closed:
        pass
    return in_worker(lambda: (text.read(), closed.closed, closed.name))


def probe_writes_to_shared_memory():
    class Pair(ctypes.Structure):
        _fields_ = (("left", ctypes.c_int), ("right", ctypes.c_int))

    pairs, numbers = fork.RawArray(Pair, 2), fork.RawArray("B", 4)
    with tempfile.TemporaryFile() as file:
        file.truncate(8)
        mapped = mmap.mmap(file.fileno(), 8)
    second, view, cell = pairs[1], memoryview(numbers), ctypes.c_int.from_buffer(mapped, 4)

    def work():
        second.right, view.cast("B")[2], cell.value = 5, 6, 7

    in_worker(work)
    return pairs[1].right, list(numbers), mapped[4]


def probe_views_of_private_memory():
    data, numbers, options = bytearray(4), array.array("i", [0, 0]), {"a": 1}
    views = memoryview(data)[1:], memoryview(numbers), options.keys()

    def work():
        views[0][0], views[1][1], options["b"] = 1, 2, 3
        return data, list(numbers), list(views[2])

    return in_worker(work)


def probe_long_containers():
    rows, inner = [(str(n), (n, None)) for n in range(500)], []
    mixed, same = [*rows, (inner,)], rows
    records = [{"tags": [n]} for n in range(500)]
    tags = records[7]["tags"]

    def work():
        rows.append(1), inner.append(2), tags.append(3)
        return same[-2:], mixed[-1], records[7]

    return in_worker(work)


def probe_native_library():
    libm = ctypes.CDLL("libm.so.6")
    libm.cos.argtypes, libm.cos.restype = [ctypes.c_double], ctypes.c_double
    return in_worker(lambda: libm.cos(0))


def probe_order_of_sets():
    class Label:
        pass

    generator = random.Random(0)
    made = []
    for size in (2, 5, 30, 300):
        words = {f"word{generator.random()}" for _ in range(2 * size)}
        numbers = set(generator.sample(range(10_000), size))
        made += [frozenset(words), words, numbers, {Label() for _ in range(size)}]
        for _ in range(size):
            words.pop()
    orders = [list(members) for members in made]

    def work():
        is_kept = orders == [list(members) for members in made]
        made[-3].update(range(1000))
        return is_kept, all(it in members for members, order in zip(made, orders) for it in order)

    return in_worker(work)


def probe_order_of_set_subclasses():
    class Labels(set):
        pass

    class Frozen(frozenset):
        pass

    labels = Labels(range(0, 4000, 64))
    labels.difference_update(range(0, 3000, 64))
    frozen = Frozen(range(4000, 0, -64))
    return in_worker(lambda: (list(labels), list(frozen)))


def probe_sockets():
    end, closed = socket.socketpair()
    end.settimeout(30), closed.send(b"sent"), closed.close()
    with end:
        return in_worker(lambda: (end.gettimeout(), end.recv(4), closed.fileno()))


def probe_weak_method():
    table = collections.UserDict(a=1)
    getter = weakref.WeakMethod(table.get)
    return in_worker(lambda: (len(table), getter()("a")))


def probe_deleted_directory():
    start = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
    names = in_worker(os.listdir)
    os.chdir(start)
    return names


def probe_process_group():
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    return in_worker(os.getpgrp) == os.getpid()


def probe_popping_from_a_set():
    numbers = set(range(6))
    numbers.add(numbers.pop())
    return in_worker(numbers.pop)


def probe_cache_that_wraps_another_function():
    cached = functools.wraps(abs)(functools.lru_cache(None)(lambda number: 10 * number))
    return in_worker(lambda: cached(-1))


def probe_type_parameters():
    if sys.version_info < (3, 12):
        return None
    exec(
        "class Box[T]:\n    def __init__(self, item: T): self.item = item",
        made := {"__name__": __name__},
    )
    return in_worker(lambda: made["Box"][int](1).item)


def probe_caches():
    calls = itertools.count()
    cached = [
        functools.lru_cache(size, typed)(lambda *words, **named: next(calls))
        for size in (None, 8)
        for typed in (False, True)
    ]

    def ask():
        return [(it(), it(1), it("a", (2,)), it(1, b=2), it((1, 2))) for it in cached]

    return ask() == in_worker(ask)


def probe_pickling_hooks_do_not_run():
    class Rows:
        made = 0

        def __new__(cls):
            cls.made += 1
            return super().__new__(cls)

        def __getstate__(self):
            return {"index": None}

    class Reduced(list):
        def __reduce__(self):
            return Reduced, ()

    rows, reduced = Rows(), Reduced([1])
    rows.index = {"a": 1}
    return in_worker(lambda: (rows.index, Rows.made, list(reduced)))


def probe_pickling_hooks_reopen_a_handle():
    class Table:
        def __init__(self):
            self.database, self.epoch = sqlite3.connect(":memory:"), 0

        def __reduce__(self):
            return Table, ()

    table = Table()
    table.epoch = 3
    return in_worker(lambda: (table.database.execute("select 1").fetchall(), table.epoch))


def probe_attributes_of_subclasses():
    class Dice(random.Random):
        pass

    class Window(collections.deque):
        pass

    class Local(threading.local):
        pass

    class Named(collections.namedtuple("Named", "value")):
        pass

    class Attributes(dict):
        def __init__(self):
            self.__dict__ = self

    things = Dice(1), Window([1], 2), Local(), Named(1), Attributes(), collections.Counter("aa")
    for thing in things:
        thing.note = "kept"

    def work():
        things[4]["late"] = 1
        return [it.note for it in things], things[0].random(), things[4].late, things[5]["a"]

    return in_worker(work)


def probe_cycle_through_a_set():
    class Node:
        key = 0

        def __hash__(self):
            return self.key

    node = Node()
    node.key = 5
    node.neighbours = {node}
    return in_worker(lambda: node in node.neighbours)


def probe_context():
    class Shape(abc.ABC):  # noqa: B024
        pass

    Shape.register(int)
    variable, other = contextvars.ContextVar("a"), contextvars.ContextVar("b", default=2)
    variable.set(1)
    numbers = (number for number in ())
    return in_worker(
        lambda: (variable.get(), other.get(), isinstance(1, Shape), isinstance(numbers, list))
    )


def probe_entries_under_an_id():
    class Sample:
        pass

    samples = [Sample(), Sample()]
    labels, seen = {id(it): label for label, it in enumerate(samples)}, {id(samples[1])}
    return in_worker(lambda: [(labels.get(id(it)), id(it) in seen) for it in samples])


run_probes(globals())
