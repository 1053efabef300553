"""Calls a kernel in another process, through driver.c: on any architecture, and with fenced scratch."""

import atexit
import functools
import mmap
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support import needs
from support.guard import PAGE, Fenced

ENTRIES = ("supported", "packed_size", "pack", "plan", "tasks", "run", "call")
FIRST_ADDRESS = 0x20_0000_0000
SPACING = 1 << 20  # unmapped bytes between regions


@functools.cache
def program(name, arch):
    """One of this folder's C files, built in a folder of its own."""
    folder = tempfile.mkdtemp(prefix="kernelgen-driver-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    source, path = Path(__file__).with_name(f"{name}.c"), Path(folder, name)
    subprocess.run([needs.program(f"{arch}-linux-gnu-gcc"), "-O1", "-static", source, "-o", path], check=True)
    return path


class _Memory:
    """The driver's address space."""

    def __init__(self):
        self.regions, self.writable, self.next = [], [], FIRST_ADDRESS

    def place(self, data, access=mmap.PROT_READ):
        data = bytes(data).ljust(-(-max(len(data), 1) // PAGE) * PAGE, b"\0")
        address, self.next = self.next, self.next + len(data) + SPACING
        self.regions.append(words([address, len(data), access]) + data)
        return address

    def place_writable(self, room):
        self.writable.append(room)
        return self.place(room, mmap.PROT_READ | mmap.PROT_WRITE)

    def place_array(self, fenced: Fenced):
        start = self.place_writable(fenced.room) if fenced.array.flags.writeable else self.place(fenced.room)
        return start + (fenced.array.ctypes.data - fenced.room.ctypes.data if fenced.array.size else PAGE)

    def read_back(self, data):
        for room in self.writable:
            room[:], data = np.frombuffer(data, np.uint8, room.size), data[room.size :]


def words(values):
    return np.array(values, np.int64).tobytes()


def call(launcher, built, arguments, sizes, *, task_by_task):
    """`arguments` are Fenced arrays, or lists of them; the writable ones receive the results."""
    manifest, memory = built.manifest, _Memory()
    block = np.zeros(-(-manifest["slots"] * 8 // PAGE) * PAGE // 8, np.int64)
    for argument in manifest["arguments"]:
        value, slot = arguments[argument["name"]], argument["slot"]
        if argument["list"]:
            block[slot] = memory.place(words([memory.place_array(item) for item in value]))
            continue
        block[slot] = memory.place_array(value)
        if argument["strided"]:
            strides = [stride // value.array.itemsize for stride in value.array.strides[:-1]]
            block[slot + 1 : slot + 1 + len(strides)] = strides
    for name, slot in manifest["sizes"].items():
        block[slot] = sizes[name]

    code = memory.place(built.image, mmap.PROT_READ | mmap.PROT_EXEC)
    entries = [code + manifest["entries"][name] if name in manifest["entries"] else 0 for name in ENTRIES]
    request = [*entries, memory.place_writable(block.view(np.uint8)), manifest["packed_slot"], task_by_task]
    data = b"".join([words([*request, len(memory.regions)]), *memory.regions])
    path = program("driver", manifest["arch"])  # a crash leaves its core file in the program's temporary folder
    done = subprocess.run([*launcher, path], input=data, capture_output=True, timeout=120, cwd=path.parent)
    assert done.returncode == 0, f"the driver ended with status {done.returncode}: {done.stderr.decode()}"
    memory.read_back(memoryview(done.stdout))
