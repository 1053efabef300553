"""Check every byte of a compiled model against its checksums, and its code against a public key. No code runs."""

from argparse import ArgumentParser, Namespace

from kernelgen_client.kgm.opening import CompiledFile
from kernelgen_client.onnx.compiled import trust_for_compiled

from .text import printable, table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="as `kernelgen compile` wrote it")
    parser.add_argument(
        "--public-key",
        metavar="KEY",
        help="default: KERNELGEN_COMPILED_KEY, or else KERNELGEN_PUBLIC_KEY; with none, signatures are not checked",
    )


def main(options: Namespace) -> None:
    trust = trust_for_compiled(None, options.public_key)
    file = CompiledFile(options.file, trust)
    file.check_all()
    print(summary(file))
    if file.index.choice:
        print(printable(file.index.choice))
    print("checksums: right")
    print("signatures:", "right" if trust.keys else "NOT CHECKED, for want of --public-key")


def summary(file: CompiledFile) -> str:
    """Tabulate each target's share of the file. Its own weights are those that no target above it has."""
    rows = [["target", "programs", "tuned kernels", "code", "weights", "own weights"]]
    seen: set[int] = set()
    for target in file.index.targets:
        entries = [entry for entry in file.index.programs if entry.target == target]
        code = {x.code.blob for x in entries}
        weights = {number for x in entries for number in x.buffers}
        sizes = (sum(file.reader.blobs[number].size for number in each) for each in (code, weights, weights - seen))
        tuned = sum(len(file.graph(x).manifest["schedule"].get("kernels", ())) for x in entries)
        rows.append([printable(target), str(len(entries)), str(tuned), *map(_amount, sizes)])
        seen |= weights
    return f"{printable(file.name)}: {_amount(file.reader.data.size)}\n{table(rows, '<>>>>>')}"


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 10**6 else f"{size / 1e3:.1f} kB"
