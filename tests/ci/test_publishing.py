"""Staging, the index and the uploads, against folders, a local git remote and a server on loopback."""

import argparse
import dataclasses
import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version
from support import artifacts
from support.artifacts import CU128, LINUX, fatbin, package

from ci import check, index, matrix, parts, publish, rehearse, stage
from ci.shell import ReleaseError, run

pytestmark = artifacts.needs_linux_compiler

PLATFORM = dataclasses.replace(matrix.PLATFORMS["linux-x86_64"], variants=["cpu", "cu128"])
WHEELS, CONDA = parts.wheels(PLATFORM), parts.conda(PLATFORM)


@pytest.fixture(autouse=True)
def without_abi_audit(monkeypatch):
    monkeypatch.setattr(check, "abi_problems", lambda path: [])


def build_release(folder, version, more=None):
    folder.mkdir(parents=True)
    cuda = package(fatbin(CU128, (8, 7)))
    artifacts.sdist(folder, version)
    artifacts.wheel(folder, f"{version}+cpu", package() | (more or {}))
    artifacts.wheel(folder, f"{version}+cu128", cuda)
    artifacts.conda_package(folder, version, "cpu_h1_0", package())
    artifacts.conda_package(folder, version, "cuda128_h1_328", cuda, ["__cuda >=12.8"])
    for extra in matrix.EXTRAS:
        artifacts.conda_package(folder, version, "0", {}, [f"awq {version}"], name=f"awq-{extra}")
    return folder


def staged_release(root, version, chosen=(parts.SDIST, WHEELS, CONDA), more=None):
    built = build_release(root / "built" / version, version, more)
    for part in chosen:
        stage.stage(part, built, root / version, f"v{version}")
    return root / version


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_each_destination_gets_its_files(tmp_path):
    assert names(staged_release(tmp_path, "1.2.0")) == [
        "conda/linux-64/awq-1.2.0-cpu_h1_0.conda",
        "conda/linux-64/awq-1.2.0-cuda128_h1_328.conda",
        "conda/linux-64/awq-bench-1.2.0-0.conda",
        "conda/linux-64/awq-data-1.2.0-0.conda",
        "conda/linux-64/awq-gguf-1.2.0-0.conda",
        "conda/linux-64/awq-serve-1.2.0-0.conda",
        f"github/awq-1.2.0+cpu-cp310-abi3-{LINUX}.whl",
        f"github/awq-1.2.0+cu128-cp310-abi3-{LINUX}.whl",
        "github/awq-1.2.0.tar.gz",
        "parts/conda-linux-x86_64",
        "parts/sdist",
        "parts/wheels-linux-x86_64",
        f"pypi/awq-1.2.0-cp310-abi3-{LINUX}.whl",
        "pypi/awq-1.2.0.tar.gz",
    ]


def test_pypi_gets_the_binaries_that_were_tested(tmp_path):
    staged = staged_release(tmp_path, "1.2.0")
    with (
        zipfile.ZipFile(*staged.glob("pypi/*.whl")) as plain,
        zipfile.ZipFile(*staged.glob("github/*cu128*")) as tested,
    ):
        assert plain.read("awq/_cuda.abi3.so") == tested.read("awq/_cuda.abi3.so")
        assert b"\nVersion: 1.2.0\n" in plain.read("awq-1.2.0.dist-info/METADATA")
        assert {member.date_time for member in plain.infolist()} == {tested.infolist()[0].date_time}


@pytest.mark.parametrize(
    ("lost", "broken"),
    [("*+cu128*.whl", WHEELS), ("*/*cpu*.conda", CONDA), ("*/awq-data*", CONDA), ("*.tar.gz", parts.SDIST)],
)
def test_an_incomplete_part_is_not_staged_and_the_others_are(tmp_path, lost, broken):
    built, others = build_release(tmp_path / "built", "1.2.0"), [p for p in (parts.SDIST, WHEELS, CONDA) if p != broken]
    next(built.glob(lost)).unlink()
    with pytest.raises(ReleaseError, match="not complete"):
        stage.stage(broken, built, tmp_path / "staged")
    assert not (tmp_path / "staged").exists()
    for part in others:
        stage.stage(part, built, tmp_path / "staged")
    assert parts.staged_in(tmp_path / "staged") == (Version("1.2.0"), {part.name for part in others})


def test_files_of_another_version_than_the_tag_are_not_staged(tmp_path):
    with pytest.raises(ReleaseError, match=r"of 1\.2\.1 is not complete"):
        stage.stage(WHEELS, build_release(tmp_path / "built", "1.2.0"), tmp_path / "staged", "v1.2.1")


def test_no_part_and_parts_of_two_versions_are_refused(tmp_path):
    with pytest.raises(ReleaseError, match="holds no part"):
        parts.staged_in(tmp_path)
    for part, version in ((WHEELS, "1.2.0"), (parts.SDIST, "1.2.1.dev3")):
        stage.stage(part, build_release(tmp_path / version, version), tmp_path / "staged")
    with pytest.raises(ReleaseError, match="several versions"):
        parts.staged_in(tmp_path / "staged")


def test_one_bad_file_stops_its_part(tmp_path):
    built = build_release(tmp_path / "built", "1.2.0")
    artifacts.wheel(built, "1.2.0+cu128", package())
    artifacts.conda_package(built, "1.2.0", "0", {}, ["awq"], name="awq-data")
    for part, problem in ((WHEELS, "CUDA extension"), (CONDA, "doesn't depend on awq ==1.2.0")):
        with pytest.raises(ReleaseError, match=problem):
            stage.stage(part, built, tmp_path / "staged")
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
                publish.to_index(staged / "github", str(remote), f"{url}/{version}/github", version, run)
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


class GitHub:
    """Stands in for gh, with one release whose assets lie in a folder. Other commands run as they are."""

    def __init__(self, folder):
        self.assets, self.remote = folder / "assets", folder / "owner" / "awq.git"
        self.assets.mkdir()
        run("git", "init", "--quiet", "--bare", self.remote)
        self.tag, self.notes, self.flags, self.uploads, self.broken = "", "", set(), [], set()

    def __call__(self, *command, **options):
        if command[0] != "gh":
            return run(*command, **options)
        words = list(map(str, command))
        action, flags = words[2], {word for word in words if word.startswith("--")}
        if action in ("create", "edit"):
            self.tag, self.flags = words[3], self.flags | flags
            self.notes = words[words.index("--notes") + 1] + ("Generated." if "--generate-notes" in flags else "")
        elif action == "upload":
            self.uploads += [Path(shutil.copy(file, self.assets)).name for file in command if isinstance(file, Path)]
            self.broken -= set(self.uploads)
        elif action == "download":
            for name in (flag.removeprefix("--pattern=") for flag in flags if flag.startswith("--pattern=")):
                shutil.copy(self.assets / name, words[words.index("--dir") + 1])
        assets = [
            {"name": name, "state": "starter" if name in self.broken else "uploaded"} for name in names(self.assets)
        ]
        return {"list": self.tag, "view": json.dumps({"body": self.notes, "assets": assets})}.get(action, "")

    def listed(self):
        entries = json.loads(run("git", "show", "gh-pages:whl/files.json", cwd=self.remote, capture=True))
        return {name: entry["sha256"] for name, entry in entries.items()}


@pytest.fixture
def github(tmp_path, monkeypatch):
    settings = {"GITHUB_SERVER_URL": tmp_path.as_uri(), "GITHUB_REPOSITORY": "owner/awq", "GITHUB_SHA": "abc"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(parts, "ALL", {part.name: part for part in (parts.SDIST, WHEELS, CONDA)})
    monkeypatch.setattr(publish, "run", GitHub(tmp_path))
    return publish.run


def release(staged, destination="github", upload=True):
    publish.main(argparse.Namespace(destination=destination, staged=staged, upload=upload))


def test_a_failed_part_is_named_and_a_rerun_completes_the_release(tmp_path, github):
    release(staged_release(tmp_path / "first", "1.2.0", [WHEELS]))
    published = {path.name: index.sha256(path) for path in github.assets.glob("*.whl")}
    assert len(published) == 2 and github.listed() == published and "--draft=false" in github.flags
    assert re.findall("^- (.*)", github.notes, re.MULTILINE) == [parts.SDIST.title, CONDA.title]

    # The wheels are built anew, with other bytes. In the last attempt they fail, but they are out already.
    github.uploads.clear()
    github.notes += " Edited."
    release(staged_release(tmp_path / "second", "1.2.0", [WHEELS, CONDA], {"awq/other.py": b""}))
    assert github.uploads == [] and CONDA.title not in github.notes
    release(staged_release(tmp_path / "third", "1.2.0", [parts.SDIST]))
    assert github.uploads == ["awq-1.2.0.tar.gz", "SHA256SUMS"]
    assert "not complete" not in github.notes and github.notes.endswith("\nGenerated. Edited.")
    assert github.listed() == published
    sums = run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=github.assets, capture=True)
    assert sums.count(": OK") == 3


def test_an_upload_that_broke_off_is_made_again(tmp_path, github):
    staged = staged_release(tmp_path, "1.2.0")
    release(staged)
    github.uploads, github.broken = [], {"awq-1.2.0.tar.gz"}
    release(staged)
    assert github.uploads == ["awq-1.2.0.tar.gz", "SHA256SUMS"]


def test_a_moved_tag_adds_nothing(tmp_path, monkeypatch, github):
    release(staged_release(tmp_path / "first", "1.2.0", [WHEELS]))
    monkeypatch.setenv("GITHUB_SHA", "def")
    with pytest.raises(ReleaseError, match="released from abc, not def"):
        release(staged_release(tmp_path / "second", "1.2.0"))
    assert "awq-1.2.0.tar.gz" not in names(github.assets)


def test_a_dry_run_changes_nothing(tmp_path, github, capsys):
    release(staged_release(tmp_path, "1.2.0"), upload=False)
    assert not (github.tag or github.uploads or run("git", "branch", cwd=github.remote, capture=True))
    held_back = re.findall(r"dry run: (\w+ \w+(?: \w+)?)", capsys.readouterr().err)
    assert held_back == ["gh release create", "gh release upload", "gh release edit", "git push", "gh api"]


@pytest.mark.parametrize(("version", "label"), [("1.2.0", "main"), ("1.2.0rc1", "rc")])
def test_pre_releases_are_marked(tmp_path, monkeypatch, github, version, label):
    monkeypatch.setattr(publish, "conda_forge", lambda *packages: tmp_path)
    staged, sent = staged_release(tmp_path, version), []
    release(staged)
    assert (github.tag, "--prerelease" in github.flags) == (f"v{version}", label == "rc")
    publish.to_conda(staged, "channel", lambda *command: sent.extend(command))
    packages = sorted((staged / "conda" / "linux-64").iterdir())
    assert sent[1:] == ["upload", "--user", "channel", "--label", label, "--skip-existing", *packages]


def test_a_missing_setting_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ANACONDA_API_TOKEN", "token")
    monkeypatch.setenv("CONDA_CHANNEL", "")
    with pytest.raises(ReleaseError, match="CONDA_CHANNEL is not set"):
        release(tmp_path, "conda")
