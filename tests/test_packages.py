"""What every package promises its users."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ["utils", "p2p", "dht", "averaging", "optim"]
PAGES = [*ROOT.glob("packages/*/README.md"), ROOT / "README.md", *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_is_typed_and_exports_exactly_what_it_lists(name):
    package = importlib.import_module(f"peergrad.{name}")
    assert (Path(package.__file__).parent / "py.typed").exists()
    visible = {each for each in vars(package) if not each.startswith("_")} - {"testing"}
    assert visible == set(package.__all__)


def test_importing_has_no_effects():
    program = f"""
import asyncio, logging, signal, threading, torch

def observe():
    policy = asyncio.get_event_loop_policy()
    handler = signal.getsignal(signal.SIGINT)
    threads = threading.active_count(), torch.get_num_threads()
    return policy, handler, threads, [*logging.root.handlers]

before = observe()
import {", ".join(f"peergrad.{name}" for name in PACKAGES)}
assert observe() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_command_imports_no_torch():
    program = "import sys, peergrad.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", PACKAGES)
def test_the_example_in_a_packages_readme_runs(name, tmp_path):
    readme = (ROOT / "packages" / name / "README.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    run = subprocess.run([sys.executable, "-c", example], capture_output=True, cwd=tmp_path)
    assert (run.returncode, run.stderr.decode()) == (0, "")


@pytest.mark.parametrize(
    "page", ["adaptive.md", "admission.md", "codecs.md", "dht.md", "state-transfer.md"]
)
def test_the_whole_programs_in_the_docs_run(page, tmp_path):
    [program] = re.findall(
        r"```python\n(from .*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=tmp_path)
    assert (run.returncode, run.stderr.decode()) == (0, "")


def test_the_loop_in_the_readme_trains():
    [loop] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    program = f"""
import torch
peers, model, loss_fn = [], torch.nn.Linear(2, 1), torch.nn.MSELoss()
loader = [(torch.randn(32, 2), torch.randn(32, 1))] * 256
{loop}
assert opt.global_step == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
