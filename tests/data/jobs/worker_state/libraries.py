"""Changes to an installed library, and to Python's own."""

import asyncio
import builtins
import codecs
import collections.abc
import copyreg
import csv
import decimal
import gc
import json
import keyword
import locale
import logging
import mimetypes
import os
import pickle
import random
import socket
import sys
import tempfile
import threading
import types
import warnings
from unittest import mock

from probing import fork, in_worker, run_probes, start_server

start_server("before-import")
os.environ["GADGETS_MODE"] = "at import"
import gadgets  # noqa: E402
from gadgets import MISSING, REGISTRY  # noqa: E402

os.environ["GADGETS_MODE"] = "later"
STAGE = "early"
gadgets.STEPS.append("before the server")
gadgets.REGISTRY["early"] = lambda: STAGE
SEEN = []
gadgets.REGISTRY["note"] = SEEN.append
EARLY_SAMPLER = gadgets.Sampler()


class Early(gadgets.Plugin):
    size = 1


start_server("after-import")
STAGE = "late"


def probe_globals():
    gadgets.SCALE, gadgets.ADDED = 3, [1]
    gadgets.PRIORITIES["low"] = gadgets.PRIORITIES.pop("low")
    del gadgets.REMOVED
    return in_worker(
        lambda: (gadgets.scaled(2), gadgets.ADDED, gadgets.PRIORITIES, hasattr(gadgets, "REMOVED"))
    )


def probe_change_undone():
    with mock.patch.object(gadgets, "version", return_value=2):
        patched = in_worker(gadgets.version)
    return patched, in_worker(gadgets.version)


def probe_values_from_the_import():
    token = gadgets.TOKEN
    return in_worker(lambda: (gadgets.IMPORTED_UNDER, token == gadgets.TOKEN))


def probe_containers():
    del gadgets.REGISTRY["old"]
    gadgets.STEPS.insert(0, "zeroth")
    gadgets.FLAGS.symmetric_difference_update("ab")
    gadgets.RECENT.move_to_end("a")
    gadgets.NESTED[0]["deep"][0]["value"] = True
    gadgets.TABLE[1] = 7
    return in_worker(
        lambda: (
            list(gadgets.REGISTRY),
            (gadgets.STEPS, gadgets.FLAGS, list(gadgets.RECENT), gadgets.NESTED, gadgets.TABLE),
        )
    )


def probe_changes_that_keep_the_size():
    gadgets.DONE.append(gadgets.WAITING.pop())
    gadgets.SYMBOLS.remove(5), gadgets.SYMBOLS.add(5 + 512)
    gadgets.CHANGED_ALONE.size = 2
    gadgets.REPLACED_DICT.__dict__ = {"size": 3}
    return in_worker(
        lambda: (
            (gadgets.WAITING, gadgets.DONE, max(gadgets.SYMBOLS)),
            (gadgets.CHANGED_ALONE.size, gadgets.REPLACED_DICT.size),
        )
    )


def probe_open_file_of_a_library():
    """Freeing the server's file object must not close the descriptor under the rank's copy."""

    def work():
        print("from the worker", file=gadgets.LOG, flush=True)
        return os.path.samestat(os.fstat(gadgets.LOG.fileno()), os.stat("gadgets.log"))

    return in_worker(work)


def probe_identity():
    def work():
        REGISTRY["by the worker"] = 1
        return MISSING is gadgets.MISSING, "by the worker" in gadgets.REGISTRY

    return in_worker(work)


def probe_instances_and_classes():
    gadgets.DEFAULT, gadgets.SMALL.size, gadgets.LIMITS.most = gadgets.LARGE, 2, 9
    gadgets.Options.colour = gadgets.Colour.BLUE
    stock = gadgets.Options.area
    gadgets.Options.area = lambda self: -stock(self)
    return in_worker(
        lambda: (
            (gadgets.DEFAULT is gadgets.LARGE, gadgets.SMALL.area(), gadgets.LIMITS.most),
            gadgets.SMALL.colour.name,
        )
    )


def probe_bases_and_classes():
    """datasets gives its IterableDataset PyTorch's as a base, without which rows repeat."""

    class Louder(gadgets.Options):
        pass

    gadgets.Builtin.__bases__ += (gadgets.Forgetful,)
    gadgets.LARGE.__class__ = Louder
    return in_worker(
        lambda: (issubclass(gadgets.Builtin, gadgets.Forgetful), type(gadgets.LARGE) is Louder)
    )


def probe_event_loop():
    async def start():
        return in_worker(lambda: asyncio.run(asyncio.sleep(0, "slept")))

    return asyncio.run(start())


def probe_functions():
    gadgets.scaled.__defaults__ = (10,)
    gadgets.scaled.__kwdefaults__["power"] = 2
    gadgets.double = gadgets.wrap(gadgets.double)
    gadgets.version.__code__ = (lambda: 5).__code__
    gadgets.turn_on()
    gadgets.show.register(float, lambda _: "a float")
    return in_worker(
        lambda: (
            (gadgets.scaled(0), gadgets.double(2), gadgets.version()),
            (gadgets.is_on(), gadgets.show(1.0)),
        )
    )


def probe_what_was_registered_before_the_server():
    Early.size = 2
    known = gadgets.Plugin.known
    return in_worker(lambda: (REGISTRY["early"](), known["Early"] is Early, known["Early"].size))


def probe_native_method_from_before_the_server():
    SEEN.append("rank")
    return in_worker(lambda: REGISTRY["note"]("worker") or SEEN)


def probe_codecs():
    codecs.register_error("star", lambda error: ("*", error.end))
    codecs.register(lambda name: codecs.lookup("latin-1") if name == "ours" else None)
    return in_worker(lambda: (b"a\xff".decode(errors="star"), "\xff".encode("ours")))


def probe_native_objects():
    next(gadgets.COUNTER), gadgets.GENERATOR.seed(5), gadgets.VARIABLE.set("set")
    gadgets.LOCAL.name = "main"
    return in_worker(
        lambda: (
            (next(gadgets.COUNTER), gadgets.GENERATOR.random()),
            (gadgets.VARIABLE.get(), gadgets.LOCAL.name),
        )
    )


def probe_shared_memory_of_a_library():
    in_worker(lambda: setattr(gadgets.COUNT, "value", 4))
    return gadgets.COUNT.value


def probe_caches():
    gadgets.settings().size, gadgets.SCALE = 6, 7
    gadgets.times_scale.cache_clear()
    return in_worker(lambda: (gadgets.settings().size, gadgets.times_scale(1)))


def probe_pickling_hook_of_a_library():
    forgetful = gadgets.Forgetful()
    forgetful.cache["kept"] = 1
    return in_worker(lambda: forgetful.cache)


def probe_abstract_classes():
    class Box:
        pass

    gadgets.Sized.register(complex)
    collections.abc.Sequence.register(Box)
    return in_worker(
        lambda: (isinstance(1j, gadgets.Sized), isinstance(Box(), collections.abc.Sequence))
    )


def probe_fork_hooks_of_a_library():
    late = gadgets.Sampler()

    def work():
        return EARLY_SAMPLER.generator.random(), late.generator.random(), random.random()

    numbers = {number for _ in range(2) for number in in_worker(work)}
    return len(numbers), in_worker(lambda: (gadgets.FORKS, gadgets.LOCK.locked()))


def probe_task_from_a_library():
    gadgets.SCALE = 11
    with fork.Pool(1) as pool:
        return pool.apply(gadgets.scaled, [1, 0])


def probe_modules():
    made = sys.modules["made_up"] = types.ModuleType("made_up")
    exec("FACTOR = 3\ndef triple(n): return FACTOR * n", vars(made))
    sys.modules["old_name"], sys.modules["colorsys"] = gadgets, None
    sys.modules["mocked"] = types.SimpleNamespace(value=1)

    def work():
        import made_up
        import mocked
        import old_name

        return made_up.triple(2), old_name is gadgets, mocked.value, sys.modules["colorsys"]

    return in_worker(work)


def probe_module_imported_again():
    def import_again():
        import keyword as again

        return again is keyword, again.kwlist[0]

    keyword.kwlist = ["old"]
    del sys.modules["keyword"]
    after_removal = in_worker(import_again)
    import keyword as second

    second.kwlist = ["second"]
    return after_removal, in_worker(lambda: (import_again(), keyword.kwlist))


def probe_standard_library():
    class Point:
        pass

    stock = json.dumps
    json.dumps = lambda value: stock(value).upper()
    json.JSONEncoder.default = lambda self, value: "default"
    copyreg.pickle(Point, lambda _: (int, (8,)))
    mimetypes.add_type("data/shard", ".shard")
    tempfile.tempdir = os.getcwd()
    threading.excepthook = lambda _: None
    found = in_worker(
        lambda: (
            (json.dumps([1j]), pickle.loads(pickle.dumps(Point())), tempfile.gettempdir()),
            (mimetypes.guess_type("a.shard"), threading.excepthook.__name__),
        )
    )
    tempfile.tempdir = None
    return found


def probe_builtins():
    stock = builtins.round
    builtins.round, builtins.ADDED = lambda number: stock(number) + 1, 2
    found = in_worker(lambda: (round(1.2), builtins.ADDED))
    builtins.round = stock
    return found


def probe_logging():
    lines = []

    class Collector(logging.Handler):
        def emit(self, record):
            lines.append(self.format(record))

    def with_rank(*words, **named):
        record = logging.LogRecord(*words, **named)
        record.rank = 3
        return record

    logger, handler = logging.getLogger("job.part"), Collector()
    handler.setFormatter(logging.Formatter("%(rank)s %(levelname)s %(message)s"))
    logging.getLogger("job").addHandler(handler)
    logging.root.setLevel(25)
    logging.addLevelName(25, "METRIC")
    logging.setLogRecordFactory(with_rank)
    logger.addFilter(lambda record: record.msg != "noise")

    def work():
        for level, text in ((20, "low"), (25, "kept"), (30, "noise")):
            logger.log(level, text)
        return lines, logger is logging.getLogger("job.part")

    return in_worker(work)


def probe_warnings():
    def work():
        try:
            warnings.warn("odd", UserWarning, stacklevel=1)
        except UserWarning:
            return "raised"

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return in_worker(work)


def probe_native_settings():
    socket.setdefaulttimeout(30)
    locale.setlocale(locale.LC_ALL, "C.UTF-8")
    decimal.getcontext().prec = 3
    csv.field_size_limit(99)
    csv.register_dialect("pipes", delimiter="|")
    sys.setswitchinterval(0.01)
    gc.set_threshold(900, 11)
    gc.disable()
    os.putenv("ONLY_NATIVE", "set")
    return in_worker(
        lambda: (
            (socket.getdefaulttimeout(), locale.setlocale(locale.LC_COLLATE)),
            (decimal.Decimal(1) / 3, csv.field_size_limit(), next(csv.reader(["a|b"], "pipes"))),
            (sys.getswitchinterval(), gc.get_threshold()[0], gc.isenabled()),
            os.system('test "$ONLY_NATIVE" = set'),
        )
    )


run_probes(globals())
