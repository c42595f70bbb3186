"""Test the package as pip builds it from a Git URL, outside the checkout."""

import ast
import json
import os
import shutil
import subprocess
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import cabkgc_hf

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_installed_wheel_predicts_outside_checkout(people_model, tmp_path):
    def run_command(*command, **options):
        return subprocess.check_output(
            command, cwd=options.pop("cwd", tmp_path), text=True, **options
        )

    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(
        ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Copy")):
        run_command("git", *command, cwd=clone)
    pip = sys.executable, "-m", "pip", "--quiet"
    run_command(*pip, "wheel", "--no-deps", f"git+{clone.as_uri()}")
    run_command(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    shutil.rmtree(clone)

    query = "--head", "p0", "--relation", "knows", "--json"
    environment = os.environ | {"PYTHONPATH": str(site)}
    result = json.loads(
        run_command(site / "bin" / "cabkgc", "predict", people_model, *query, env=environment)
    )
    expected = cabkgc_hf.predict(people_model, ("p0", "knows"))["answers"]
    assert result["answers"] == [pytest.approx(answer, abs=1e-4) for answer in expected]
    # The installed copy ran, and cached its compiled kernels.
    assert list(site.rglob("fused_kernel*.nbi"))


def get_distribution_name(requirement):
    return canonicalize_name(Requirement(requirement).name)


def iter_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    """A transitive dependency can be dropped by the next release of the library that needs it."""
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    user_extras = [extras[name] for name in extras if name not in ("dev", "benchmarks")]
    lines = "\n".join([setup["options"]["install_requires"], *user_extras]).splitlines()
    declared = set(map(get_distribution_name, filter(None, lines)))
    directories = [ROOT / name for name in ("src", "metrics", "dataset_scripts")]
    first_party_packages = {
        path.stem for name in ("src", "dataset_scripts") for path in (ROOT / name).iterdir()
    }
    providers = packages_distributions()
    undeclared = {
        package: str(path.relative_to(ROOT))
        for directory in directories
        for path in directory.rglob("*.py")
        for package in set(iter_imported_packages(path))
        - first_party_packages
        - sys.stdlib_module_names
        if declared.isdisjoint(map(get_distribution_name, providers.get(package, [package])))
    }
    assert not undeclared, f"Add these to setup.cfg: {sorted(undeclared.items())}"
