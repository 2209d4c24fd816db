"""What every package promises its users."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ["utils", "p2p", "dht", "averaging", "optim", "remote"]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PACKAGE_READMES = [ROOT / "packages" / name / "README.md" for name in PACKAGES]
PAGES = [*sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/README.md")]), *PACKAGE_READMES, *DOCS]


def name_of(page):
    return str(page.relative_to(ROOT))


def programs_in(page):
    """A fragment, which cannot run alone, is fenced as `py`."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def anchors_in(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_is_typed_and_exports_exactly_what_it_lists(name):
    package = importlib.import_module(f"peergrad.{name}")
    assert (Path(package.__file__).parent / "py.typed").exists()
    visible = {each for each in vars(package) if not each.startswith("_")}
    # Its public modules show once some other test has imported them.
    assert visible - {"testing", "strategy", "lightning", "transformers"} == set(package.__all__)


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


def with_marks(page):
    """Importing torch takes seconds, so only CI runs the programs that do."""
    needs_torch = "torch" in "".join(programs_in(page))
    return pytest.param(page, marks=[pytest.mark.large] * needs_torch, id=name_of(page))


@pytest.mark.parametrize(
    "page", [with_marks(page) for page in [*PACKAGE_READMES, *filter(programs_in, DOCS)]]
)
def test_the_program_on_a_page_runs(page, tmp_path):
    [program] = programs_in(page)
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=tmp_path)
    assert (run.returncode, run.stderr.decode()) == (0, "")


def test_the_loop_in_the_readme_trains(tmp_path):
    [loop] = programs_in(ROOT / "README.md")
    program = f"""
import torch
peers, model, loss_fn = [], torch.nn.Linear(2, 1), torch.nn.MSELoss()
dataset = torch.utils.data.TensorDataset(torch.randn(4096, 2), torch.randn(4096, 1))
{loop}
assert (opt.global_step, opt.finished) == (3, True)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
    assert (tmp_path / "checkpoints/step-3").is_dir()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        ("README.md", "docs/*.md"),
        ("README.md", "docs/api/*.md"),
        ("README.md", "docs/reference/*.md"),
        ("README.md", "docs/internals/README.md"),
        ("docs/internals/README.md", "[!R]*.md"),
    ],
)
def test_an_index_links_to_every_page(index, pattern):
    folder, text = (ROOT / index).parent, (ROOT / index).read_text()
    pages = [page.relative_to(folder) for page in folder.glob(pattern)]
    assert pages
    assert [page for page in pages if f"({page})" not in text] == []


def test_the_source_names_only_pages_that_exist():
    patterns = "packages/**/*.py", "src/**/*.py", "benchmarks/**/*.py", "tools/**/*.py"
    texts = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_can_be_read_in_about_an_hour():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/*.md")) < 18_500
