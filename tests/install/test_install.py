"""Each way to install, into a fresh environment. Run with `hatch run test-install`."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
USER_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PEERGRAD_SIBLINGS", "PYTHONDONTWRITEBYTECODE")
}
# Compiling takes three times as long as installing, and little of what is installed is imported.
PIP_INSTALL = ["install", "--no-compile"]
TEST_TOOLS = ["hypothesis", "pytest-timeout"]
TORCH_FREE = ["packages/utils", "packages/p2p", "packages/dht"]
# Quick tests that reach what the other packages use of numpy, xxhash, safetensors and the rest.
LIBRARY_TESTS = [
    "packages/averaging/tests/averager/test_blocking.py",
    "packages/averaging/tests/codecs",
    "packages/averaging/tests/transfer",
    "packages/optim/tests/checkpoint",
    "packages/optim/tests/data",
    "packages/optim/tests/api/test_optimizer.py",
    "packages/optim/tests/strategies/test_power_sgd.py",
    "packages/remote/tests/test_saving.py",
    "tests/launcher",
    "tests/monitor",
]

STORE_AND_GET = """
import importlib.util
from peergrad.dht import DHT

with DHT() as first, DHT(first.addresses) as second:
    assert first.store("key", ("value", 1))
    assert second.get("key").value == ("value", 1)
assert not any(map(importlib.util.find_spec, ["torch", "numpy", "peergrad.averaging"]))
"""


def run(*command, cwd, **variables):
    options = {"cwd": cwd, "env": USER_ENVIRONMENT | variables, "text": True}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("snapshot")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init"], ["add", "."], ["commit", "--message=Snapshot"]:
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheels(snapshot, tmp_path_factory):
    """The installs by path and by git URL test the isolated builds, which take much longer."""
    folder = tmp_path_factory.mktemp("wheels")
    source = shutil.copytree(snapshot, folder / "source")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    run(*command, source, *source.glob("packages/*"), cwd=folder, PEERGRAD_SIBLINGS="ranges")
    shutil.rmtree(source)
    assert len(list(folder.glob("*-py3-none-any.whl"))) == 7
    return folder


@pytest.fixture(scope="module")
def our_torch(tmp_path_factory):
    """A folder of links to our torch and to what that needs, which would take long to install."""
    folder, names = tmp_path_factory.mktemp("torch"), ["torch"]
    for name in names:
        installed = distribution(name)
        for entry in {path.parts[0] for path in installed.files} - {"..", "__pycache__"}:
            if not (folder / entry).exists():
                (folder / entry).symlink_to(installed.locate_file(entry))
        for needed in map(Requirement, installed.requires or ()):
            is_needed = needed.marker is None or needed.marker.evaluate({"extra": ""})
            if is_needed and needed.name not in names:
                names.append(needed.name)
    return folder


class Environment:
    def __init__(self, request, folder, python):
        self._fixture, self._folder = request.getfixturevalue, folder
        run(python, "-m", "venv", folder, cwd=folder.parent)
        [self._site_packages] = folder.glob("lib/*/site-packages")

    def run(self, program, *arguments, cwd=None):
        return run(self._folder / "bin" / program, *arguments, cwd=cwd or self._folder)

    def test(self, *arguments):
        self.run("pytest", "-p", "no:cacheprovider", *arguments, cwd=self._fixture("snapshot"))

    def borrow_torch(self):
        """pip counts it as installed, and changes nothing outside the environment."""
        (self._site_packages / "torch.pth").write_text(str(self._fixture("our_torch")))

    def install(self, way, package=None, *, extras="", beside=()):
        """Installs from a copy that is then removed, so that nothing can depend on the checkout."""
        checkout = shutil.copytree(self._fixture("snapshot"), self._folder / "my checkout")
        folder = f"packages/{package}" if package else "."
        if way == "path":
            arguments = [f"./{folder}{extras}"]
        elif way == "git":
            subdirectory = f"#subdirectory={folder}" if package else ""
            arguments = [f"git+{checkout.as_uri()}{subdirectory}"]
        else:
            wheels = self._fixture("wheels")
            [wheel] = wheels.glob(f"peergrad_{package}-*" if package else "peergrad-*")
            arguments = ["--find-links", wheels, f"{wheel}{extras}"]
        self.run("pip", *PIP_INSTALL, *arguments, *beside, cwd=checkout)
        shutil.rmtree(checkout)
        self.run("pip", "check")

    def assert_has_all_the_source(self):
        snapshot = self._fixture("snapshot")
        sources = [snapshot / "src", *snapshot.glob("packages/*/src")]
        assert contents(self._site_packages) == contents(*sources)


def contents(*roots):
    """Of the files in the `peergrad` folder of each."""
    return {
        path.relative_to(root): path.read_bytes()
        for root in roots
        for path in root.glob("peergrad/**/*")
        if path.is_file() and path.suffix != ".pyc"
    }


@pytest.fixture
def create(request, tmp_path):
    yield lambda python=sys.executable: Environment(request, tmp_path / "venv", python)
    shutil.rmtree(tmp_path / "venv")


def lower_bounds(*folders, extras=()):
    """Pins for what those packages and those extras of theirs need, other than torch."""
    requirements = []
    for folder in folders:
        project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())
        hook = project["tool"]["hatch"].get("metadata", {}).get("hooks", {}).get("custom")
        requirements += (hook or project["project"])["dependencies"]
        optional = project["project"].get("optional-dependencies", {})
        requirements += [each for extra in extras for each in optional.get(extra, ())]
    others = {each for each in requirements if not each.startswith(("peergrad", "torch>"))}
    return sorted(each.replace(">=", "==") for each in others)


def assert_the_demo_runs(environment, peers):
    output = environment.run("peergrad", "demo", "--steps", "10", "--peers", str(peers))
    assert "All peers hold the same weights" in output


# The longest come first, so that the two test processes end together.
@pytest.mark.parametrize("python", ["3.12", "3.13"])
def test_the_torch_free_packages_pass_their_tests_on_newer_pythons(create, python):
    environment = create(f"python{python}")
    environment.install("wheel", "dht", extras="[schema]", beside=TEST_TOOLS)
    environment.test(*TORCH_FREE)


def test_the_torch_free_packages_pass_their_tests_at_their_lower_bounds_without_uvloop(create):
    environment, pins = create("python3.11"), lower_bounds(*TORCH_FREE, extras=["schema"])
    tools = [*TEST_TOOLS, "mypy", "types-protobuf"]
    environment.install("wheel", "dht", extras="[schema]", beside=[*pins, *tools])
    environment.run("pip", "uninstall", "--yes", "uvloop")
    environment.test(*TORCH_FREE)


def test_the_meta_package_works_from_wheels_at_all_lower_bounds_but_torchs(create):
    environment, pins = create(), lower_bounds(".", *ROOT.glob("packages/*"))
    environment.borrow_torch()
    environment.install("wheel", beside=[*pins, *TEST_TOOLS])
    environment.assert_has_all_the_source()
    environment.test(*LIBRARY_TESTS)
    assert_the_demo_runs(environment, peers=1)


def test_the_adapters_work_at_the_lower_bounds_of_their_extras(create):
    environment = create()
    pins = set(lower_bounds("packages/optim", extras=["lightning", "transformers"]))
    pins -= set(lower_bounds("packages/optim"))
    environment.borrow_torch()
    beside = [*pins, *TEST_TOOLS, "datasets", "peft", "psutil", "torchdata"]
    environment.install("wheel", "optim", extras="[lightning,transformers]", beside=beside)
    # Those that start processes would import the frameworks again and again.
    selection = ["-m", "examples", "-k", "not two_ranks and not needs_no_extra"]
    tests = [f"tests/examples/test_adapters{each}.py" for each in ("", "_manual", "_order")]
    environment.test(*tests, *selection)


def test_the_meta_package_by_path_gives_a_demo_that_runs(create):
    environment = create()
    environment.borrow_torch()
    environment.install("path")
    environment.assert_has_all_the_source()
    assert_the_demo_runs(environment, peers=2)


def test_the_meta_package_by_git_url_gives_the_same_files_and_its_command(create):
    environment = create()
    environment.borrow_torch()
    environment.install("git")
    environment.assert_has_all_the_source()
    assert "demo" in environment.run("peergrad", "--help")


@pytest.mark.parametrize("way", ["path", "git", "wheel"])
def test_the_dht_alone_needs_no_torch_and_no_numpy(create, way):
    environment = create()
    environment.install(way, "dht")
    environment.run("python", "-c", STORE_AND_GET)
