"""Measures rounds, downloads and steps against their targets, with the rivals in the same run.

A whole run writes its tables and a plot into docs/internals/benchmarks.md. It fails if a result is
wrong or a target is missed. It needs Linux, since peers run in a network namespace with no way out.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.harness.results import DOCS
from benchmarks.harness.rivals import isolate
from benchmarks.rounds.download import time_downloads
from benchmarks.rounds.round import (
    CIPHER,
    SYSTEMS,
    Rounds,
    Work,
    WrongResultError,
    equal_shapes,
    time_in_turns,
    time_rounds,
    transformer_layer,
)
from benchmarks.rounds.speed_report import Row, plot_chunks, seconds, table, write_page
from benchmarks.training.accumulation import time_batches

PARTS = ("rivals", "floor", "codecs", "scale", "memory", "download", "step", "load", "chunks")
# Just under a whole number of Noise messages, as the default is.
CHUNK_SIZES = [2**power - 2 ** (power - 9) for power in range(17, 24)]

USUAL = Work(shapes=equal_shapes(25_000_000))
MANY_PEERS = Work(peers=16, shapes=equal_shapes(6_000_000))
TINY = Work(shapes=equal_shapes(1000))


def compare(entries: Sequence[tuple[str, Work]]) -> list[Rounds]:
    """Small groups take turns. Several groups of 16 would not fit in memory."""
    if any(work.peers > 4 for _, work in entries):
        # hivemind grows with each round, and five of the layer's nearly fill a machine of 24 GB.
        count = 3 if entries[0][1].nbytes > USUAL.nbytes else 5
        results = [time_rounds(system, work, count) for system, work in entries]
    else:
        results = time_in_turns(entries, 49 if entries[0][1] == TINY else 19)
    for (system, _), rounds in zip(entries, results, strict=True):
        if rounds.wrong and system == "peergrad":
            raise WrongResultError(f"{rounds.wrong} rounds gave a wrong mean")
    return results


def measure(*works: Work) -> list[Rounds]:
    return compare([("peergrad", work) for work in works])


def against_rivals(hidden: int) -> Iterator[Row]:
    layer = Work(peers=16, shapes=transformer_layer(hidden), codec="fp16")
    for name, work, target in (
        ("4 peers, 25M values", USUAL, 5),
        ("4 peers, 25M values, fp16", replace(USUAL, codec="fp16"), 5),
        ("16 peers, 6M values", MANY_PEERS, 5),
        (f"16 peers, a layer of width {hidden:,}, fp16", layer, 5),
        ("4 peers, 1,000 values", TINY, 8),
    ):
        systems = SYSTEMS if work.codec == "none" else ("peergrad", "hivemind")
        results = dict(zip(systems, compare([(system, work) for system in systems]), strict=True))
        row = Row.faster(name, {system: each.median for system, each in results.items()}, target)
        faults = [
            f"; {system} was wrong in {each.wrong} of {len(each.seconds)} rounds"
            for system, each in results.items()
            if each.wrong
        ]
        yield replace(row, against=row.against + "".join(faults))


def against_floor() -> Iterator[Row]:
    """The floor is gloo's round, and then sealing and opening its bytes on the same cores."""
    for name, work, target in ("4 peers, 25M", USUAL, 1.3), ("16 peers, 6M", MANY_PEERS, 2):
        entries = [(system, work) for system in ("peergrad", "gloo", CIPHER)]
        ours, gloo, cipher = (each.median for each in compare(entries))
        floor = f"the floor: gloo {seconds(gloo)}, AES-GCM {seconds(cipher)}"
        yield Row(f"{name} values", seconds(ours), floor, ours / (gloo + cipher), target)


def codecs() -> Iterator[Row]:
    names = "int8", "int4"
    plain, *others = measure(USUAL, *(replace(USUAL, codec=name) for name in names))
    for name, ours in zip(names, others, strict=True):
        yield Row.within(
            f"4 peers, 25M values, {name}", ours.median, plain.median, "with no codec", 1
        )


def scale() -> Iterator[Row]:
    pieces, whole = measure(Work(shapes=equal_shapes(25_000_000, tensors=2000)), USUAL)
    yield Row.within("25M values as 2,000 tensors", pieces.median, whole.median, "as one", 1.25)
    small, large = measure(*(Work(peers=2, shapes=equal_shapes(n * 10**6)) for n in (25, 250)))
    yield Row.within("2 peers, 250M values", large.median, small.median, "for 25M", 11)


def memory() -> Iterator[Row]:
    for work in USUAL, replace(USUAL, peers=16):
        name, grown = f"Peak memory beyond the tensors, {work.peers} peers", measure(work)[0].memory
        texts = f"{grown / 1e6:.0f} MB", f"{work.nbytes / 1e6:.0f} MB of tensors"
        yield Row(name, *texts, ratio=grown / work.nbytes, target=1.5)


def download() -> Iterator[Row]:
    medians = {}
    for system in "peergrad", "hivemind":
        medians[system], wrong = time_downloads(system, count=5)
        if wrong:
            raise WrongResultError(f"{wrong} downloads of {system} gave a wrong state")
    yield Row.faster("Download of a 400 MB state", medians, 3)


def step() -> Iterator[Row]:
    wrapped, bare = time_batches(turns=15)
    yield Row.within("A batch with `Optimizer.step()`", wrapped, bare, "bare", 1.1)


def under_load() -> list[list[str]]:
    rows = [["4 peers, 25M values", "Median round", "The loop's worst stall: median", "Longest"]]
    for codec, is_training in ("none", False), ("int4", False), ("none", True), ("int4", True):
        [rounds] = measure(replace(USUAL, codec=codec, is_training=is_training, watches_loop=True))
        name = f'`"{codec}"`' + (", beside a training thread" if is_training else "")
        figures = rounds.median, statistics.median(rounds.stalls), max(rounds.stalls)
        rows.append([name, *map(seconds, figures)])
    return rows


def chunk_sweep() -> dict[str, dict[int, Rounds]]:
    sweep = {}
    for name, work in {"4 peers, 25M values": USUAL, "16 peers, 6M values": MANY_PEERS}.items():
        # Beyond the first size that holds a whole share, nothing changes.
        sizes = [size for size in CHUNK_SIZES if size < 2 * work.nbytes / work.peers]
        results = measure(*(replace(work, chunk_bytes=size) for size in sizes))
        sweep[name] = dict(zip(sizes, results, strict=True))
    return sweep


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="only print these")
    parser.add_argument("--hidden", type=int, default=2048, help="the transformer layer's width")
    options = parser.parse_args()
    parts = options.parts or PARTS
    isolate(SYSTEMS if {"rivals", "floor", "download"} & set(parts) else ())

    sources = [against_rivals(options.hidden), against_floor(), codecs(), scale(), memory()]
    sources += [download(), step()]
    rows = []
    for part, source in zip(PARTS, sources, strict=False):
        for row in source if part in parts else ():
            print(" | ".join([*row.cells, row.verdict]), flush=True)
            rows.append(row)
    tables = {"speed": table([Row.HEADINGS, *(row.cells for row in rows)])}
    if "load" in parts:
        tables["load"] = table(under_load())
        print(tables["load"], flush=True)
    sweep = chunk_sweep() if "chunks" in parts else {}
    for name, results in sweep.items():
        for size, each in results.items():
            print(f"{name}, chunks of {size:,}: {seconds(each.median)}, {each.memory / 1e6:.0f} MB")
    if not options.parts:
        write_page(DOCS / "benchmarks.md", tables)
        plot_chunks(sweep, DOCS / "chunk-size.png")
    return int(not all(row.is_met for row in rows))


if __name__ == "__main__":
    sys.exit(main())
