"""The package works outside this checkout. Its dependencies come from the tests' own environment."""

import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

from tests.support.repositories import commit_files, run_git

ROOT = Path(__file__).parents[2]


def test_demo_runs_after_install_from_git_url(tmp_path):
    """pip builds a wheel from the URL and installs it, so this also tests the wheel."""
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    run_git(source, "init")
    commit_files(
        source, {name: (ROOT / name).read_text("ascii", "ignore") for name in ("pyproject.toml", "README.md")}
    )

    venv.create(prefix := tmp_path / "installed", symlinks=os.name != "nt")
    python = shutil.which("python", path=prefix / ("Scripts" if os.name == "nt" else "bin"))
    packages = Path(
        subprocess.check_output(
            [python, "-c", "import site; print(site.getsitepackages()[-1])"], text=True
        ).strip()
    )
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip = [
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
    ]
    subprocess.run([*pip, "--ignore-installed", f"git+{source.as_uri()}"], check=True, capture_output=True)

    module_path = subprocess.check_output(
        [python, "-c", "import covey; print(covey.__file__)"], text=True, cwd=tmp_path
    )
    assert Path(module_path.strip()).is_relative_to(packages)
    covey = shutil.which("covey", path=Path(python).parent)
    delivery_result = subprocess.run([covey, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert delivery_result.returncode == 0, delivery_result.stdout + delivery_result.stderr
    for expected_text in (
        "scripted",
        "discount  fix round 1",
        "conflicts in prices.py",
        "Merged into main: 5.",
        "Ran 3 tests",
    ):
        assert expected_text in delivery_result.stdout

    demo_result = subprocess.run([covey, "demo", "--nodes"], cwd=tmp_path, capture_output=True, text=True)
    assert demo_result.returncode == 0, demo_result.stderr
    for expected_text in (
        "is killed",
        "takes over",
        "16 of 16 tasks finished, 0 done twice",
        "answer is 92,938",
    ):
        assert expected_text in demo_result.stdout
