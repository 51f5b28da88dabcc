"""Staging, the index and the uploads, against folders, a local git remote and a server on loopback."""

import argparse
import dataclasses
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import artifacts
from support.artifacts import CU128, LINUX, fatbin, package

from ci import check, index, matrix, publish, rehearse, stage
from ci.shell import ReleaseError

pytestmark = artifacts.needs_linux_compiler

PLATFORM = dataclasses.replace(matrix.PLATFORMS["linux-x86_64"], variants=["cpu", "cu128"])


@pytest.fixture(autouse=True)
def without_abi_audit(monkeypatch):
    monkeypatch.setattr(check, "abi_problems", lambda path: [])


def build_release(folder, version):
    folder.mkdir(parents=True)
    cuda = package(fatbin(CU128, (8, 7)))
    artifacts.sdist(folder, version)
    artifacts.wheel(folder, f"{version}+cpu", package())
    artifacts.wheel(folder, f"{version}+cu128", cuda)
    artifacts.conda_package(folder, version, "cpu_h1_0", package())
    artifacts.conda_package(folder, version, "cuda128_h1_328", cuda, ["__cuda >=12.8"])
    return folder


def staged_release(root, version):
    stage.stage(build_release(root / "built" / version, version), root / version, [PLATFORM], f"v{version}")
    return root / version


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_each_destination_gets_its_files(tmp_path):
    staged = staged_release(tmp_path, "1.2.0")
    assert names(staged) == [
        "conda/linux-64/awq-1.2.0-cpu_h1_0.conda",
        "conda/linux-64/awq-1.2.0-cuda128_h1_328.conda",
        "github/SHA256SUMS",
        f"github/awq-1.2.0+cpu-cp310-abi3-{LINUX}.whl",
        f"github/awq-1.2.0+cu128-cp310-abi3-{LINUX}.whl",
        "github/awq-1.2.0.tar.gz",
        f"pypi/awq-1.2.0-cp310-abi3-{LINUX}.whl",
        "pypi/awq-1.2.0.tar.gz",
    ]
    subprocess.run(["sha256sum", "--check", "--strict", "--quiet", "SHA256SUMS"], cwd=staged / "github", check=True)


def test_pypi_gets_the_binaries_that_were_tested(tmp_path):
    staged = staged_release(tmp_path, "1.2.0")
    with (
        zipfile.ZipFile(*staged.glob("pypi/*.whl")) as plain,
        zipfile.ZipFile(*staged.glob("github/*cu128*")) as tested,
    ):
        assert plain.read("awq/_cuda.abi3.so") == tested.read("awq/_cuda.abi3.so")
        assert b"\nVersion: 1.2.0\n" in plain.read("awq-1.2.0.dist-info/METADATA")
        assert {member.date_time for member in plain.infolist()} == {tested.infolist()[0].date_time}


@pytest.mark.parametrize("lost", ["*+cu128*.whl", "*/*cpu*.conda", "*.tar.gz"])
def test_an_incomplete_release_is_not_staged(tmp_path, lost):
    built = build_release(tmp_path / "built", "1.2.0")
    next(built.glob(lost)).unlink()
    with pytest.raises(ReleaseError, match=r"not complete|expected one"):
        stage.stage(built, tmp_path / "staged", [PLATFORM])
    assert not (tmp_path / "staged").exists()


def test_files_of_another_version_than_the_tag_are_not_staged(tmp_path):
    with pytest.raises(ReleaseError, match=r"release 1\.2\.1 is not complete"):
        stage.stage(build_release(tmp_path / "built", "1.2.0"), tmp_path / "staged", [PLATFORM], "v1.2.1")


def test_one_bad_file_stops_the_release(tmp_path):
    built = build_release(tmp_path / "built", "1.2.0")
    artifacts.wheel(built, "1.2.0+cu128", package())
    with pytest.raises(ReleaseError, match="CUDA extension"):
        stage.stage(built, tmp_path / "staged", [PLATFORM])
    assert not (tmp_path / "staged").exists()


def test_pip_finds_new_and_earlier_releases_and_checks_their_hashes(tmp_path):
    remote = tmp_path / "remote"
    subprocess.run(["git", "init", "--quiet", "--bare", remote], check=True)

    def download(requirement, folder):
        pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "download", "--no-cache-dir"]
        options = ["--no-deps", "--dest", tmp_path / "got", "--index-url", f"{url}/site/{folder}"]
        shutil.rmtree(tmp_path / "got", ignore_errors=True)
        done = subprocess.run([*pip, *options, requirement], capture_output=True, text=True)
        return done.stderr if done.returncode else names(tmp_path / "got")[0].split("-")[1]

    with rehearse.serving(tmp_path) as url:
        for version in ("1.9.0", "1.10.0"):
            staged = staged_release(tmp_path, version)
            for _ in range(2):  # A job that is run again adds nothing.
                publish.to_index(staged, str(remote), f"{url}/{version}/github")
        subprocess.run(["git", "clone", "--quiet", "--branch", "gh-pages", remote, tmp_path / "site"], check=True)
        assert subprocess.check_output(["git", "rev-list", "--count", "HEAD"], cwd=tmp_path / "site") == b"2\n"

        assert download("awq", "whl/cpu") == "1.10.0+cpu"
        assert download("awq==1.9.0+cu128", "whl") == "1.9.0+cu128"
        artifacts.wheel(staged / "github", "1.10.0+cpu", package() | {"awq/swapped.py": b""})
        assert "DO NOT MATCH THE HASHES" in download("awq", "whl/cpu")


def test_a_listed_wheel_is_never_replaced(tmp_path):
    index.add(tmp_path / "site", [artifacts.wheel(tmp_path, "1.0+cpu", {})], "/files")
    before = (tmp_path / "site/whl/cpu/awq/index.html").read_text()
    with pytest.raises(ReleaseError, match="other contents"):
        index.add(tmp_path / "site", [artifacts.wheel(tmp_path, "1.0+cpu", {"awq/new.py": b""})], "/files")
    assert (tmp_path / "site/whl/cpu/awq/index.html").read_text() == before


def test_links_are_escaped(tmp_path):
    index.add(tmp_path / "site", [artifacts.wheel(tmp_path, "1.0+cpu", {})], '/a"b/')
    page = (tmp_path / "site/whl/cpu/awq/index.html").read_text()
    assert 'href="/a&quot;b/awq-1.0%2Bcpu-' in page
    assert 'data-requires-python="&gt;=3.10"' in page


@pytest.fixture
def commands(monkeypatch):
    """Records what `publish` would run. `answers` gives the output of `gh release list` and `view`."""

    class Recorder(list):
        def __call__(self, *command, **options):
            self.append([getattr(word, "name", word) for word in command])
            return self.answers.get(command[2], "")

    recorder = Recorder()
    recorder.answers = {}
    monkeypatch.setattr(publish, "run", recorder)
    return recorder


@pytest.mark.parametrize(("version", "label"), [("1.2.0", "main"), ("1.2.0rc1", "rc")])
def test_pre_releases_are_marked(tmp_path, monkeypatch, commands, version, label):
    monkeypatch.setattr(publish, "conda_forge", lambda *packages: tmp_path)
    staged = staged_release(tmp_path, version)
    publish.to_github(staged, "owner/awq")
    publish.to_conda(staged, "channel")
    _, create, upload = commands
    assert create[:4] == ["gh", "release", "create", f"v{version}"]
    assert create[-4:] == names(staged / "github")
    assert ("--prerelease" in create) == (label == "rc")
    assert upload[1:] == [
        "upload",
        "--user",
        "channel",
        "--label",
        label,
        "--skip-existing",
        *names(staged / "conda/linux-64"),
    ]


def test_an_interrupted_github_release_is_completed_and_never_changed(tmp_path, commands):
    staged = staged_release(tmp_path, "1.2.0")
    first, *rest = sorted((staged / "github").iterdir())
    commands.answers = {"list": "v1.2.0\nv1.1.0", "view": f"{first.name} sha256:{index.sha256(first)}"}
    publish.to_github(staged, "owner/awq")
    assert commands[2] == ["gh", "release", "upload", "v1.2.0", "--repo", "owner/awq", *(path.name for path in rest)]
    commands.answers["view"] = f"{first.name} sha256:0"
    with pytest.raises(ReleaseError, match="other contents"):
        publish.to_github(staged, "owner/awq")


def test_a_missing_setting_is_named(tmp_path, monkeypatch, commands):
    monkeypatch.setenv("ANACONDA_API_TOKEN", "token")
    monkeypatch.setenv("CONDA_CHANNEL", "")
    with pytest.raises(ReleaseError, match="CONDA_CHANNEL is not set"):
        publish.main(argparse.Namespace(destination="conda", staged=tmp_path))
    assert not commands
