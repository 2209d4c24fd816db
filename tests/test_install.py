"""Each way to install, into a fresh environment. Run with `hatch run test-install`."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parent.parent
USER_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PEERGRAD_SIBLINGS", "PYTHONDONTWRITEBYTECODE")
}
# The published range would take the newest torch, with gigabytes of CUDA.
TORCH = f"torch=={version('torch').partition('+')[0]}"
# Compiling all of torch takes three times as long as installing it, and little of it is imported.
PIP_INSTALL = ["install", "--no-compile"]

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
    folder = tmp_path_factory.mktemp("wheels")
    source = shutil.copytree(snapshot, folder / "source")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder]
    run(*command, source, *source.glob("packages/*"), cwd=folder, PEERGRAD_SIBLINGS="ranges")
    shutil.rmtree(source)
    assert len(list(folder.glob("*-py3-none-any.whl"))) == 6
    return folder


@pytest.fixture
def programs(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")


def install(request, programs, way, package=None, extra=()):
    """Installs from a copy that is then removed, so that nothing can depend on the checkout."""
    checkout = shutil.copytree(request.getfixturevalue("snapshot"), programs.parent / "my checkout")
    folder = f"packages/{package}" if package else "."
    if way == "path":
        arguments = [f"./{folder}"]
    elif way == "git":
        arguments = [f"git+{checkout.as_uri()}" + (f"#subdirectory={folder}" if package else "")]
    else:
        wheels = request.getfixturevalue("wheels")
        [wheel] = wheels.glob(f"peergrad_{package}-*" if package else "peergrad-*")
        arguments = ["--find-links", wheels, wheel]
    run(programs / "pip", *PIP_INSTALL, *arguments, *extra, cwd=checkout)
    shutil.rmtree(checkout)
    run(programs / "pip", "check", cwd=programs)


@pytest.mark.parametrize("way", ["path", "git", "wheel"])
def test_the_meta_package_gives_a_demo_that_runs(request, programs, way):
    install(request, programs, way, extra=[TORCH])
    output = run(programs / "peergrad", "demo", "--steps", "10", "--peers", "2", cwd=programs)
    assert "All peers hold the same weights" in output


def test_the_lower_bounds_other_than_torchs_are_true(request, programs, snapshot):
    pins = set()
    for path in [snapshot / "pyproject.toml", *snapshot.glob("packages/*/pyproject.toml")]:
        project = tomllib.loads(path.read_text())
        hook = project["tool"]["hatch"].get("metadata", {}).get("hooks", {}).get("custom")
        extras = project["project"].get("optional-dependencies", {}).values()
        for requirement in itertools.chain((hook or project["project"])["dependencies"], *extras):
            if not re.match("peergrad|torch", requirement):
                pins.add(requirement.replace(">=", "=="))
    install(request, programs, "wheel", extra=[TORCH, *pins, "hypothesis", "pytest-timeout"])
    # The simulated swarms take minutes, and reach no further into the dependencies.
    slow = ["faults", "swarm", "broken", "groups", "churn", "joining", "chaos", "every_strategy"]
    quick = " and ".join(f"not test_{name}" for name in slow)
    run(programs / "pytest", "packages", "-k", quick, "-p", "no:cacheprovider", cwd=snapshot)
    run(programs / "peergrad", "demo", "--steps", "5", "--peers", "1", cwd=programs)


@pytest.mark.parametrize(
    ("python", "has_uvloop"), [("3.11", False), ("3.12", True), ("3.13", True)]
)
def test_the_torch_free_packages_pass_their_tests_alone(
    snapshot, wheels, tmp_path, python, has_uvloop
):
    run(f"python{python}", "-m", "venv", "venv", cwd=tmp_path)
    programs, [wheel] = tmp_path / "venv/bin", wheels.glob("peergrad_dht-*")
    tools = ["hypothesis", "mypy", "pytest-timeout", "types-protobuf"]
    run(
        programs / "pip",
        *PIP_INSTALL,
        "--find-links",
        wheels,
        f"{wheel}[schema]",
        *tools,
        cwd=tmp_path,
    )
    if not has_uvloop:
        run(programs / "pip", "uninstall", "--yes", "uvloop", cwd=tmp_path)
    packages = [f"packages/{name}" for name in ("utils", "p2p", "dht")]
    run(programs / "pytest", *packages, "-p", "no:cacheprovider", cwd=snapshot)


# The shortest come last, so that the two test processes end together.
@pytest.mark.parametrize("way", ["path", "git", "wheel"])
def test_the_dht_alone_needs_no_torch_and_no_numpy(request, programs, way):
    install(request, programs, way, "dht")
    run(programs / "python", "-c", STORE_AND_GET, cwd=programs)
