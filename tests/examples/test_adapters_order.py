"""The adapters deal the data out, or else give each peer an order of its own."""

import contextlib
import gc
import itertools
import os
import queue
import random
from pathlib import Path

import datasets
import lightning
import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from peergrad.dht import DHT
from peergrad.optim import Synchronous
from peergrad.optim._frameworks._ordering._loaders import PeerOrder
from peergrad.optim.lightning import PeerCallback
from peergrad.optim.transformers import PeerTrainer
from peergrad.utils import UsageError

pytestmark = [
    pytest.mark.examples,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),  # torchdata calls it.
]

COUNT, BATCH = 48, 4
EPOCH = COUNT // BATCH
ALL = list(range(COUNT))
ROWS = [{"input_ids": [number] * (1 + number % 3)} for number in ALL]
RUNS = itertools.count()
HAS_REBALANCE = hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler")


def membership():
    return {"run_id": f"run {next(RUNS)}", "strategy": Synchronous(target_batch_size=1)}


def collate(rows):
    return {"input_ids": torch.tensor([row["input_ids"][0] for row in rows])}


def loader(data=ROWS, **options):
    size = {} if "batch_sampler" in options else {"batch_size": BATCH}
    return DataLoader(data, collate_fn=collate, **size | options)


def seeded():
    return torch.Generator().manual_seed(0)


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


class Backwards(Sampler):
    def __len__(self):
        return COUNT

    def __iter__(self):
        return reversed(ALL)


class Stream(IterableDataset):
    def __init__(self, rows=ROWS):
        self.rows = list(rows)

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


class Reshuffling(Stream):
    def __init__(self, shuffler):
        super().__init__()
        self.shuffler = shuffler

    def __iter__(self):
        self.shuffler.shuffle(self.rows)
        yield from self.rows


class Batches:
    """Neither a loader nor a dataset."""

    def __iter__(self):
        return iter(loader())


def hub_stream(shards, rows=ROWS):
    """With a fingerprint, `datasets` does not pickle the table, which fails with pyarrow 27."""
    table = datasets.table.InMemoryTable.from_pylist(rows)
    return datasets.Dataset(table, fingerprint="rows").to_iterable_dataset(shards)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.validated = [], []

    def forward(self, input_ids):
        self.seen.append(input_ids.tolist())
        # Like dropout, it moves the global generator on.
        return {"loss": (self.weight * torch.rand(len(input_ids))).mean()}

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        return self(torch.cat([part["input_ids"] for part in parts]))["loss"]

    def validation_step(self, batch):
        self.validated += batch["input_ids"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def with_transformers(dht, folder, data=ROWS, *, steps=2 * EPOCH, kind=PeerTrainer, **options):
    resume, model = options.pop("resume", None), Net()
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **{"save_strategy": "no"} | options,
    )
    trainer = kind(model, arguments, collate, data, dht=dht, **membership())
    trainer.train(resume_from_checkpoint=resume)
    return model.seen


def with_lightning(dht, data, *, steps=2 * EPOCH, model=None, fit=(), callbacks=(), **options):
    lightning.seed_everything(0, verbose=False)
    model = model or Net()
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[PeerCallback(dht, **membership()), *callbacks],
        max_steps=steps,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(callbacks),
        logger=False,
        **options,
    )
    trainer.fit(model, data, **dict(fit))
    return model.seen


@pytest.fixture(scope="module")
def peers():
    """They are not connected, so each has a run to itself."""
    with DHT() as one, DHT() as other:
        yield one, other


@pytest.fixture(autouse=True)
def _forget_the_frameworks_state(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_own_orders(one, other, again):
    """Each is two epochs. Twelve batches fall in the same order once in 479 million times."""
    assert one == again
    epochs = [seen[at : at + len(seen) // 2] for seen in (one, other) for at in (0, len(seen) // 2)]
    assert [sorted(flat(epoch)) for epoch in epochs] == [ALL] * 4
    assert all(first != second for first, second in itertools.combinations(epochs, 2))


class OwnSampler(PeerTrainer):
    def _get_train_sampler(self, *_):
        return Backwards()


class OwnLoader(PeerTrainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(loader(shuffle=True, generator=seeded()))


TRAINERS = {
    **{
        f"{name}, data_seed={seed}": lambda name=name, seed=seed: {
            "train_sampling_strategy": name,
            "data_seed": seed,
        }
        for name in [
            "random",
            "sequential",
            "group_by_length",
            *["batch_rebalance"] * HAS_REBALANCE,
        ]
        for seed in (None, 1)
    },
    "own sampler": lambda: {"kind": OwnSampler},
    "own loader": lambda: {"kind": OwnLoader},
    "stream": lambda: {"data": Stream()},
    "datasets": lambda: {"data": hub_stream(1)},
    "shuffled datasets": lambda: {"data": hub_stream(4).shuffle(seed=42, buffer_size=8)},
    "persistent workers": lambda: {
        "data": Stream(),
        "dataloader_num_workers": 2,
        "dataloader_persistent_workers": True,
    },
}


@pytest.mark.parametrize("case", TRAINERS)
def test_the_trainer_gives_each_peer_its_own_order_and_resumes_in_it(peers, tmp_path, case):
    def run(dht, **options):
        return with_transformers(dht, tmp_path, **TRAINERS[case](), **options)

    one = run(peers[0], save_strategy="steps", save_steps=EPOCH + 5)
    assert_own_orders(one, run(peers[1]), run(peers[0]))
    assert run(peers[0], resume=str(tmp_path / f"checkpoint-{EPOCH + 5}")) == one[EPOCH + 5 :]


def test_the_scripts_seed_still_changes_the_order(peers, tmp_path):
    options = {"steps": EPOCH, "train_sampling_strategy": "group_by_length"}
    one, other = (with_transformers(peers[0], tmp_path, data_seed=n, **options) for n in (1, 2))
    assert one != other


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return loader()


LOADERS = {
    "in order": loader,
    "shuffled": lambda: loader(shuffle=True),
    "seeded generator": lambda: loader(shuffle=True, generator=seeded()),
    "own sampler": lambda: loader(sampler=Backwards()),
    "own batch sampler": lambda: loader(batch_sampler=list(BatchSampler(ALL, BATCH, False))),
    "whole batches": lambda: DataLoader(list(loader()), batch_size=None),
    "data module": Data,
    "stream": lambda: loader(Stream()),
    "datasets": lambda: loader(hub_stream(4)),
    "iterable": Batches,
    "workers": lambda: loader(shuffle=True, num_workers=2),
    "persistent workers": lambda: loader(hub_stream(4), num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("case", LOADERS)
def test_lightning_gives_each_peer_its_own_order(peers, case):
    runs = (with_lightning(dht, LOADERS[case]()) for dht in [*peers, peers[0]])
    assert_own_orders(*runs)


def test_lightning_orders_loaders_that_it_asks_for_early_or_again(peers):
    class Early(Net):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    options = {"reload_dataloaders_every_n_epochs": 1}
    runs = (with_lightning(dht, Data(), model=Early(), **options) for dht in [*peers, peers[0]])
    assert_own_orders(*runs)


def test_lightning_validates_in_order_even_with_the_training_loader(peers):
    model, both = Net(), loader()
    seen = with_lightning(peers[0], both, model=model, fit={"val_dataloaders": both})
    assert flat(seen) != ALL * 2
    assert model.validated == ALL[: 2 * BATCH] + ALL * 2


@pytest.mark.parametrize(
    ("options", "are_paired"),
    [
        (dict, True),
        (lambda: {"shuffle": True, "generator": seeded()}, True),
        (lambda: {"shuffle": True}, False),
        (lambda shared=seeded(): {"shuffle": True, "generator": shared}, False),  # noqa: B008
    ],
    ids=["in order", "equal generators", "shuffled", "one generator"],
)
def test_several_loaders_stay_paired_or_independent(peers, options, are_paired):
    runs = [
        with_lightning(dht, [loader(**options()), loader(**options())])
        for dht in [*peers, peers[0]]
    ]
    for part in slice(BATCH), slice(BATCH, None):
        assert_own_orders(*([batch[part] for batch in seen] for seen in runs))
    assert all(batch[:BATCH] == batch[BATCH:] for batch in runs[0]) == are_paired


@pytest.mark.parametrize(
    ("kind", "step"), [(DataLoader, EPOCH), (StatefulDataLoader, EPOCH + 5)], ids=["epoch", "batch"]
)
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_lightning_resumes_in_its_order(peers, tmp_path, kind, step):
    def run(**options):
        torch.manual_seed(0)  # torchdata's sampler draws its seed when it is made.
        return with_lightning(peers[0], kind(ROWS, BATCH, True, collate_fn=collate), **options)

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=step)
    whole = run(callbacks=[saver])
    assert run(fit={"ckpt_path": tmp_path / f"step={step}.ckpt"}) == whole[step:]


def read(data, peer=b"one", batches=None):
    batches = itertools.islice(PeerOrder(peer, 0).apply(data), batches)
    return [batch["input_ids"].tolist() for batch in batches]


def test_a_sampler_of_ones_own_keeps_its_batches_and_a_short_one_stays_last():
    batches = read(loader(sampler=Backwards(), batch_size=5))
    assert sorted(batches) == sorted(BatchSampler(Backwards(), 5, False))
    assert batches[-1] == [2, 1, 0]


def test_a_sampler_of_a_subset_keeps_to_it():
    assert sorted(flat(read(loader(sampler=SubsetRandomSampler(ALL[::2]))))) == ALL[::2]


@pytest.mark.parametrize("generator", [seeded, lambda: None])
def test_peers_draw_different_samples_from_a_weighted_sampler(generator):
    def drawn(peer):
        torch.manual_seed(0)
        sampler = WeightedRandomSampler([0] + [1] * (COUNT - 1), 16, generator=generator())
        return sorted(flat(read(loader(sampler=sampler), peer)))

    assert drawn(b"one") == drawn(b"one") != drawn(b"other")


def test_an_endless_sampler_is_shuffled_a_pass_at_a_time():
    one, other = (read(loader(sampler=itertools.cycle(ALL)), p, EPOCH) for p in (b"1", b"2"))
    assert one != other
    assert sorted(flat(one)) == sorted(flat(other)) == ALL


def test_the_scripts_generators_are_left_as_they_were():
    generator = seeded()
    batches = PeerOrder(b"one", 0).apply(loader(shuffle=True, generator=generator)).batch_sampler
    before = torch.get_rng_state(), generator.get_state()
    assert len(list(batches)) == EPOCH
    assert all(map(torch.equal, before, (torch.get_rng_state(), generator.get_state())))


class Endless(IterableDataset):
    def __iter__(self):
        return ({"input_ids": [number]} for number in itertools.count())


LONG = [{"input_ids": [number]} for number in range(6400)]


@pytest.mark.parametrize(
    "stream",
    [Endless, lambda: hub_stream(1, LONG), lambda: hub_stream(64, LONG).skip(1)],
    ids=["endless", "one shard", "shards in a fixed order"],
)
def test_peers_take_different_samples_from_a_stream_and_not_the_same_in_another_order(stream):
    one, other = (set(flat(read(loader(stream()), peer, 100))) for peer in (b"one", b"other"))
    assert len(one) == len(other) == 400
    assert len(one & other) < 400 / 6


def test_a_stream_of_many_shards_is_read_once():
    reads = []
    stream = hub_stream(64, LONG[:640]).map(lambda row, note=reads.append: note(None) or row)
    one = flat(read(loader(stream)))
    assert sorted(one) == list(range(640))
    assert 640 <= len(reads) < 700
    assert len(set(one[:40]) & set(flat(read(loader(stream), b"other", 10)))) < 20


def test_what_a_stream_holds_out_stays_out():
    stream = hub_stream(4).shuffle(seed=42, buffer_size=8)
    held_out = [row["input_ids"][0] for row in stream.take(8)]
    assert sorted(flat(read(loader(stream.skip(8)))) + held_out) == ALL
    odd = hub_stream(16).filter(lambda _, index: index % 2, with_indices=True)
    assert sorted(flat(read(loader(odd)))) == ALL[1::2]


class Drawing(IterableDataset):
    def __iter__(self):
        return (ROWS[index] for index in torch.randperm(COUNT))


class Counting(Stream):
    epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(self.rows, COUNT)
        self.epoch += 1


@pytest.mark.parametrize(
    "stream",
    [
        Drawing,
        Counting,
        lambda: Reshuffling(random),
        lambda: Reshuffling(random.Random(0)),
        lambda: Reshuffling(np.random.default_rng(0)),
        lambda: Reshuffling(random.SystemRandom()),
        lambda: ChainDataset([Reshuffling(random.Random(0))]),
    ],
)
def test_a_stream_that_shuffles_itself_gives_each_sample_once(stream):
    def epochs(peer):
        lightning.seed_everything(0, verbose=False)
        data = loader(stream())
        return read(data, peer), read(data, peer)

    one, other = epochs(b"one"), epochs(b"other")
    assert [sorted(flat(epoch)) for epoch in (*one, *other)] == [ALL] * 4
    assert one[1] != one[0] != other[0]


def test_a_stream_that_can_be_read_only_once_keeps_its_samples_and_its_order():
    class Held(IterableDataset):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            return iter(self.source.get, None) if self.source is waiting else self.source

    class Enclosed(IterableDataset):
        def __iter__(self):
            yield from rows

    rows, waiting = (row for row in ROWS), queue.SimpleQueue()
    for row in [*ROWS, None]:
        waiting.put(row)
    for stream in Held(iter(ROWS)), Held(waiting), Enclosed():
        assert flat(read(loader(stream))) == ALL


def test_a_stream_that_changes_between_its_readings_is_refused():
    readings = []

    class Shrinking(IterableDataset):
        def __iter__(self):
            readings.append(None)
            return iter(ROWS[: -len(readings)])

    with pytest.raises(UsageError, match=r"the Shrinking began alike .* keep_order=True"):
        read(loader(Shrinking()))


def test_a_stream_whose_place_is_saved_resumes_there():
    def ordered():
        return PeerOrder(b"one", 0).apply(
            StatefulDataLoader(hub_stream(4), BATCH, collate_fn=collate)
        )

    first, second = ordered(), ordered()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert flat(batch["input_ids"].tolist() for batch in second) == ALL[BATCH:]


def test_a_worker_init_fn_can_split_a_stream():
    class Whole(Stream):
        def __iter__(self):
            return iter(self.rows)

    def split(number):
        stream = get_worker_info().dataset
        stream.rows = stream.rows[number::2]

    assert sorted(flat(read(loader(Whole(), num_workers=2, worker_init_fn=split)))) == ALL


def test_two_ranks_split_an_order_of_their_own(torchrun):
    """Each rank runs the end of this file."""
    assert torchrun(__file__).finish().count("has its own orders") == 2


def check_two_ranks(peers, rank):
    def of_both(seen):
        torch.distributed.all_gather_object(both := [None, None], seen)
        return [first + second for first, second in zip(*both, strict=True)]

    strategies = ["random", "group_by_length", *["batch_rebalance"] * HAS_REBALANCE]
    for number, options in enumerate(
        [
            *({"train_sampling_strategy": each} for each in strategies),
            {"data": Stream()},
            {"data": hub_stream(4), "accelerator_config": {"dispatch_batches": False}},
        ]
    ):
        folder = Path(str(number))
        options |= {"steps": EPOCH, "save_strategy": "steps", "save_steps": 8}
        one, other = (of_both(with_transformers(dht, folder, **options)) for dht in peers)
        resumed = with_transformers(peers[1], folder, **options, resume=f"{folder}/checkpoint-8")
        assert_own_orders(one, other, one)
        assert of_both(resumed) == other[8:], options

    for data, is_injected in [
        (lambda: loader(shuffle=True), True),
        (lambda: loader(sampler=SubsetRandomSampler(ALL)), True),
        (lambda: loader(sampler=DistributedSampler(ROWS, 2, rank)), False),
        (lambda: loader(ROWS[rank::2], shuffle=True), False),
        (lambda: loader(Stream(ROWS[rank::2])), True),
    ]:
        options = {"steps": EPOCH, "devices": 2, "use_distributed_sampler": is_injected}
        runs = (with_lightning(dht, data(), **options) for dht in [*peers, peers[0]])
        assert_own_orders(*map(of_both, runs))


if __name__ == "__main__":
    gc.freeze()  # Each run has the collector search all other objects.
    with contextlib.ExitStack() as stack:
        rank = int(os.environ["RANK"])
        check_two_ranks([None if rank else stack.enter_context(DHT()) for _ in range(2)], rank)
    print("has its own orders", flush=True)
    # torch aborts if a gloo thread frees a collective's tensors while the interpreter shuts down.
    os._exit(0)
