"""asyncrl as users install it. Its dependencies are borrowed from the environment that runs the tests."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers.commands import call, make_project
from tests.helpers.paths import ROOT
from tests.helpers.runs import audit


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(tiny, tmp_path, source):
    environment, project = tmp_path / "environment", tmp_path / "project"
    venv.create(environment, symlinks=True)
    [site] = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    python = environment / "bin/python"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *options, package], check=True, cwd=tmp_path)

    project.mkdir()
    flags = [*make_project(project), "--model", tiny()]
    found = call([python, "-c", "import asyncrl.actors; print(asyncrl.actors.__file__)"], project)
    assert found.stdout.startswith(str(site))
    done = call([environment / "bin/asyncrl", "train", *flags], project)
    assert done.returncode == 0, done.stderr
    audit(project / "run")
