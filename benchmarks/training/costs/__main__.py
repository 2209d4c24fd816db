"""Measures a peer's memory, its bus traffic and the time that `step()` adds, at two sizes.

It needs Linux. With no accelerator, the bus and the device's memory are those of a stand-in.
"""

import argparse
import json
import select
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch

from benchmarks.harness.results import report_targets
from benchmarks.training.costs.job import Job
from tools.worker import Worker

PARTS = "memory", "device", "time"
STEPS = 12
JOINERS = 2
# Each has its limit in models, and the models in the state that peers share.
MEMORY_ROWS = {
    ("Synchronous", False): (7, 3),
    ("DiLoCo, int4", False): (8, 2),
    ("DiLoCo, int4", True): (9, 2),
}
MAX_BUS_MODELS = 0.2

Figures = dict[str, float]


def start(stack: ExitStack, task: str, job: Job) -> Worker:
    command = [sys.executable, "-m", "benchmarks.training.costs.peer", task]
    return stack.enter_context(Worker([*command, json.dumps(asdict(job))]))


def ask(task: str, job: Job, answer: str) -> Any:
    with ExitStack() as stack:
        return start(stack, task, job).expect(answer)


def peak_of(workers: list[Worker], command: object) -> int:
    for worker in workers:
        worker.send(str(command))
    return int(max(worker.expect("peak") for worker in workers))


def measure_plain(job: Job) -> float:
    with ExitStack() as stack:
        (worker := start(stack, "memory", job)).expect("peak")
        return peak_of([worker], STEPS) / job.model_bytes


def measure_run(job: Job, *, has_joiners: bool) -> Figures:
    """Returns peaks in models: in training, while saving, while serving, and of a joiner."""
    with ExitStack() as stack:

        def add_peer(**changes: Any) -> Worker:
            (worker := start(stack, "memory", replace(job, **changes))).expect("address")
            return worker

        first = start(stack, "memory", job)
        job = replace(job, address=first.expect("address"))
        first.expect("peak")
        peers = [first, add_peer()]
        peers[1].expect("peak")
        peaks = {"training": peak_of(peers, STEPS), "saving": peak_of(peers[:1], "save")}
        if has_joiners:
            peaks |= {"serving": 0, "joining": 0}
            loading, started = list[Worker](), 0
            # They come at different steps, and the run goes on until all have loaded it.
            for step in range(STEPS + 1, 10 * STEPS):
                if started < JOINERS:
                    loading.append(add_peer(seed=(started := started + 1)))
                peaks["serving"] = max(peaks["serving"], peak_of(peers, step))
                for joiner in [each for each in loading if has_answered(each)]:
                    peaks["joining"] = max(peaks["joining"], joiner.expect("peak"))
                    peak_of([joiner], "leave")
                    loading.remove(joiner)
                if started == JOINERS and not loading:
                    break
            else:
                raise RuntimeError("a joiner has not caught up")
    return {name: peak / job.model_bytes for name, peak in peaks.items()}


def has_answered(worker: Worker) -> bool:
    assert worker.process.stdout is not None
    return bool(select.select([worker.process.stdout], [], [], 0)[0])


def measure_memory(job: Job, targets: dict[str, bool]) -> Figures:
    figures = {"Memory of plain PyTorch": measure_plain(job)}
    for (strategy, overlap), (limit, state) in MEMORY_ROWS.items():
        name = f"Memory of {strategy}{', with overlap' * overlap}"
        run = measure_run(replace(job, strategy=strategy, overlap=overlap), has_joiners=not overlap)
        figures |= {f"{name}, {part}": peak for part, peak in run.items()}
        targets[f"{name}: at most {limit} models"] = run["training"] <= limit
        for part in sorted(run.keys() - {"training"}):
            targets[f"{name}, {part}: one state more"] = run[part] <= run["training"] + state
    return figures


def measure_device(job: Job, targets: dict[str, bool]) -> Figures:
    figures = {}
    for strategy, is_lora in (
        ("Synchronous, int4", False),
        ("DiLoCo, int4", False),
        ("DiLoCo, int4", True),
    ):
        run = replace(job, strategy=strategy, is_lora=is_lora)
        found, name = ask("device", run, "device"), f"{strategy}{', LoRA' * is_lora}"
        bus = max(found["to_host"], found["to_device"]) / run.model_bytes
        figures[f"Bus of {name}, the busier way"] = bus
        if not is_lora:
            figures[f"Memory of {name}, on {found['name']}"] = found["peak"] / run.model_bytes
        targets[f"Bus of {name}: at most {MAX_BUS_MODELS} models"] = bus <= MAX_BUS_MODELS
    return figures


def measure_time(job: Job, targets: dict[str, bool]) -> Figures:
    """Its unit is the inner optimizer's own step, which grows as the model does."""
    seconds = ask("time", replace(job, on_device=torch.accelerator.is_available()), "seconds")
    print(f"AdamW's step takes {seconds['plain']:.4f} s at {job.parameters:,} parameters")
    return {
        "Time that a batch adds": seconds["batch"] / seconds["plain"],
        "Time that a global step adds": seconds["global"] / seconds["plain"] - 1,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, nargs="+", default=[10**7, 10**8])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    measures = dict(zip(PARTS, [measure_memory, measure_device, measure_time], strict=True))
    columns: list[Figures] = []
    for parameters in sorted(options.parameters):
        targets: dict[str, bool] = {}  # Those of the largest model count.
        columns.append({})
        for part in options.parts:
            columns[-1] |= measures[part](Job(parameters=parameters), targets)
            print(f"Measured: {part}, at {parameters:,} parameters", flush=True)

    print(f"\n{'':60}", *(f"{each:>12,}" for each in sorted(options.parameters)))
    for name in columns[0]:
        print(f"{name:60}", *(f"{each[name]:12.3f}" for each in columns))
        if len(columns) > 1:
            targets[f"{name}: grows no faster than the model"] = (
                columns[-1][name] <= columns[0][name]
            )
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
