"""Starts the fabric libraries as a job would. Call these only in a probe process."""

from __future__ import annotations

import functools
import mmap
import os
from typing import Any, Iterator

from forkguard.diagnosis.host import machine
from forkguard.diagnosis.host.probe_process import Send
from forkguard.errors import ForkguardError

# Only the first members of each struct are declared. Their offsets are stable since libfabric 1.0.
_DECLARATIONS = """
    struct fi_fabric_attr { void *fabric; char *name; char *prov_name; };
    struct fi_info {
        struct fi_info *next;
        uint64_t caps, mode;
        uint32_t addr_format;
        size_t src_addrlen, dest_addrlen;
        void *src_addr, *dest_addr, *handle, *tx_attr, *rx_attr, *ep_attr, *domain_attr;
        struct fi_fabric_attr *fabric_attr;
    };
    struct fi_ops_fabric { size_t size; int (*domain)(void *, struct fi_info *, void **, void *); };
    struct fid_fabric { size_t fclass; void *context, *fid_ops; struct fi_ops_fabric *ops; };
    uint32_t fi_version(void);
    int fi_getinfo(uint32_t, char *, char *, uint64_t, struct fi_info *, struct fi_info **);
    int fi_fabric(struct fi_fabric_attr *, struct fid_fabric **, void *);

    void **ibv_get_device_list(int *);
    char *ibv_get_device_name(void *);
    void *ibv_open_device(void *);
    void *ibv_alloc_pd(void *);
    void *ibv_reg_mr(void *, void *, size_t, int);

    bool cxil_is_copy_on_fork(void);
"""
_FI_ENODATA = 61
_IBV_ACCESS_LOCAL_WRITE = 1
_MAP_HUGETLB = 0x40000

_keep_alive: list[object] = []  # Garbage collection would unload a library or unmap a buffer.


@functools.lru_cache(maxsize=None)
def declarations() -> Any:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    return ffi


def _load(path: str) -> Any:
    try:
        library = declarations().dlopen(path, os.RTLD_LAZY)
    except OSError as error:
        # cffi wraps the text of dlerror() in a long message of its own.
        cause = str(error).partition("': ")[2].partition(".  Additionally")[0] or str(error)
        raise ForkguardError(f"it cannot be loaded: {cause}") from None
    _keep_alive.append(library)
    return library


def _provider_infos(library: Any) -> Iterator[Any]:
    ffi = declarations()
    first = ffi.new("struct fi_info **")
    status = library.fi_getinfo(library.fi_version(), ffi.NULL, ffi.NULL, 0, ffi.NULL, first)
    if status not in (0, -_FI_ENODATA):
        raise ForkguardError(f"fi_getinfo failed: {os.strerror(abs(status))}")
    info = first[0]
    while info:
        yield info
        info = info.next


def _open_domain(library: Any, info: Any) -> int:
    ffi = declarations()
    fabric, domain = ffi.new("struct fid_fabric **"), ffi.new("void **")
    status = library.fi_fabric(info.fabric_attr, fabric, ffi.NULL)
    return int(status or fabric[0].ops.domain(fabric[0], info, domain, ffi.NULL))


def start_libfabric(path: str, send: Send) -> None:
    library = _load(path)
    packed = library.fi_version()
    send(version=f"{packed >> 16}.{packed & 0xFFFF}")
    providers: dict[str, Any] = {}
    for info in _provider_infos(library):
        name = os.fsdecode(declarations().string(info.fabric_attr.prov_name))
        providers.setdefault(name.partition(";")[0], info)
    started = {name: name for name in sorted(providers) if not name.startswith("ofi_")}
    send(started=list(started))

    # libfabric 1.11.2 arms its fork handler when an EFA fabric opens, and 1.13 when a domain does.
    for name in (name for name in ("efa", "verbs") if name in providers):
        status = _open_domain(library, providers[name])
        if status and name == "efa":
            raise ForkguardError(f"its EFA domain does not open: {os.strerror(abs(status))}")
        if not status:
            started[name] = f"{name} (domain opened)"
    send(started=list(started.values()))


def _buffer(is_huge: bool) -> Any:
    size = machine.meminfo("Hugepagesize") * 1024 if is_huge else mmap.PAGESIZE
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | (_MAP_HUGETLB if is_huge else 0))
    except OSError as error:
        raise ForkguardError(f"cannot map a page to register: {error.strerror}") from None
    memory[0] = 1
    _keep_alive.append(memory)
    return declarations().from_buffer(memory)


def start_verbs(path: str, send: Send, *, with_huge_page: bool) -> Any:
    """Register one buffer with every device. Return it, or None if the library sees no device."""
    ffi, library = declarations(), _load(path)
    count = ffi.new("int *")
    devices = library.ibv_get_device_list(count)
    if not devices or not count[0]:
        return None
    buffer = _buffer(with_huge_page)
    registered, failures = [], []
    for device in devices[0 : count[0]]:
        name = os.fsdecode(ffi.string(library.ibv_get_device_name(device)))
        context = library.ibv_open_device(device)
        domain = context and library.ibv_alloc_pd(context)
        if domain and library.ibv_reg_mr(domain, buffer, len(buffer), _IBV_ACCESS_LOCAL_WRITE):
            registered.append(name)
        else:
            step = "cannot register memory (see ulimit -l)" if domain else "does not open"
            failures.append(f"{name} {step}: {os.strerror(ffi.errno)}")
    # A scheduler often grants a job only some of the devices, and one is enough for a verdict.
    if not registered:
        raise ForkguardError(failures[0])
    send(started=registered)
    return buffer


def open_device(node: str, send: Send, *, with_huge_page: bool) -> None:
    """Only open it. To register memory on Slingshot takes a CXI service from the scheduler."""
    _buffer(with_huge_page)
    try:
        os.open(node, os.O_RDWR)
    except OSError as error:
        raise ForkguardError(f"{node} does not open: {error.strerror}") from None
    send(started=[os.path.basename(node)])


def would_libcxi_mark(is_copy_on_fork_reported: bool) -> bool:
    """Whether libcxi would mark registered pages with MADV_DONTFORK.

    Ask libcxi itself if possible: built with old headers, it ignores what the kernel reports.
    """
    if "CXI_FORK_SAFE" not in os.environ:
        return False
    try:
        return not _load("libcxi.so.1").cxil_is_copy_on_fork()
    except (ForkguardError, AttributeError):
        return not is_copy_on_fork_reported
