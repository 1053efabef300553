"""Private folders and whole-file writes."""

import contextlib
import os

StrPath = str | os.PathLike[str]


def default_cache_dir() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("KERNELGEN_CACHE_DIR") or os.path.join(base, "kernelgen")


def make_private(folder: StrPath) -> None:
    """Ensure a folder that only this user can enter. Raises OSError if it cannot be made or is another user's."""
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.stat(folder)
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{os.fspath(folder)} belongs to another user")
    if status.st_mode & 0o077:
        os.chmod(folder, 0o700)


def write_whole(path: StrPath, data: bytes, mode: int = 0o600) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = f"{os.fspath(path)}.{os.urandom(6).hex()}.part"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
