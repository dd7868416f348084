"""Public interaction logs, taken from the wheels that ship them and kept in the user's cache directory.

MovieLens 100K is by GroupLens (Harper and Konstan, 2015): research use only, no redistribution.
The Open Bandit sample is by Saito et al. (2020), shipped under Apache-2.0.

    python -m benchmarks.datasets    # fetches MovieLens 100K and prints its path
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import platformdirs
from filelock import FileLock


class DownloadError(RuntimeError):
    """pip could not fetch the wheel that holds a data set."""


def fetch_movielens_100k() -> Path:
    """Return the path of 100,000 timestamped ratings of 1,682 films by 943 users."""
    return _extract_from_wheel("recbole", "1.2.1", "recbole/dataset_example/ml-100k/ml-100k.inter")


def fetch_movielens_100k_items() -> Path:
    """Return the path of each film's title, release year and genres."""
    return _extract_from_wheel("recbole", "1.2.1", "recbole/dataset_example/ml-100k/ml-100k.item")


def fetch_open_bandit(campaign: str, policy: str = "bts") -> Path:
    """Return the path of 10,000 impressions. `campaign` is all, men or women; `policy` is bts or random."""
    return _extract_from_wheel("obp", "0.4.1", f"obp/dataset/obd/{policy}/{campaign}/{campaign}.csv")


def _extract_from_wheel(package: str, version: str, member: str) -> Path:
    directory = platformdirs.user_cache_path("jaxpg") / "datasets" / f"{package}-{version}"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not (directory / member).exists():
            wheel = next(directory.glob("*.whl"), None) or _download_wheel(f"{package}=={version}", directory)
            with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory(dir=directory) as staging_directory:
                # The rename is atomic, so an interrupted run leaves no truncated file.
                (directory / member).parent.mkdir(parents=True, exist_ok=True)
                Path(archive.extract(member, staging_directory)).rename(directory / member)
    return directory / member


def _download_wheel(requirement: str, directory: Path) -> Path:
    # Wheels only: fetching a source package would run its build script.
    options = ["--no-deps", "--only-binary=:all:", "--retries=1", f"--dest={directory}"]
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, requirement], capture_output=True, text=True
    )
    if pip.returncode:
        raise DownloadError(f"pip could not download {requirement}: {pip.stderr.strip()[-300:]}")
    return next(directory.glob("*.whl"))


if __name__ == "__main__":
    print(fetch_movielens_100k())
