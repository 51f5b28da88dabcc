"""Uploads a staged release. Each destination can be run again after a failure. PyPI's upload is PyPA's own action."""

import argparse
import os
from pathlib import Path

from packaging.utils import parse_sdist_filename
from packaging.version import Version

from ci import index
from ci.environments import conda_forge, scripts_of
from ci.shell import ReleaseError, only, run, scratch

INDEX_BRANCH = "gh-pages"
COMMITTER = ["-c", "user.name=awq release", "-c", "user.email=release@awq.invalid"]


def version_in(staged: Path) -> Version:
    return parse_sdist_filename(only(staged / "pypi", "*.tar.gz").name)[1]


def setting(name: str) -> str:
    if not os.environ.get(name):
        raise ReleaseError(f"{name} is not set. docs/release.md lists what publishing needs.")
    return os.environ[name]


def to_github(staged: Path, repository: str) -> None:
    version = version_in(staged)
    tag, files = f"v{version}", sorted((staged / "github").iterdir())
    where = ["--repo", repository]
    tags = run("gh", "release", "list", *where, "--limit=1000", "--json=tagName", "--jq=.[].tagName", capture=True)
    if tag not in tags.split():
        kind = ["--prerelease"] if version.is_prerelease else []
        run("gh", "release", "create", tag, *where, "--verify-tag", "--generate-notes", *kind, *files)
        return
    listing = run(
        "gh", "release", "view", tag, *where, "--json=assets", '--jq=.assets[]|.name+" "+.digest', capture=True
    )
    uploaded = {name: digest for name, _, digest in (line.partition(" ") for line in listing.splitlines())}
    if changed := [f.name for f in files if f.name in uploaded and uploaded[f.name] != f"sha256:{index.sha256(f)}"]:
        raise ReleaseError(f"{tag} already has {', '.join(changed)} with other contents. Release a new version.")
    if missing := [file for file in files if file.name not in uploaded]:
        run("gh", "release", "upload", tag, *where, *missing)
    run("gh", "release", "edit", tag, *where, "--draft=false")


def to_index(staged: Path, remote: str, base_url: str) -> None:
    """Adds the wheels, which are served under `base_url`, to the index that the git remote's branch holds."""
    with scratch() as site:
        if run("git", "ls-remote", "--heads", remote, INDEX_BRANCH, capture=True):
            run("git", "clone", "--quiet", "--branch", INDEX_BRANCH, "--single-branch", remote, site)
        else:
            run("git", "init", "--quiet", "--initial-branch", INDEX_BRANCH, site)
        index.add(site, sorted((staged / "github").glob("*.whl")), base_url)
        run("git", "add", "--all", cwd=site)
        if run("git", "status", "--porcelain", cwd=site, capture=True):
            run("git", *COMMITTER, "commit", "--quiet", "--message", f"Add awq {version_in(staged)}", cwd=site)
            run("git", "push", "--quiet", remote, INDEX_BRANCH, cwd=site)


def to_conda(staged: Path, channel: str) -> None:
    label = "rc" if version_in(staged).is_prerelease else "main"  # conda itself would offer a pre-release to everyone.
    anaconda = scripts_of(conda_forge("anaconda", "anaconda-client=1.13")) / "anaconda"
    run(anaconda, "upload", "--user", channel, "--label", label, "--skip-existing", *sorted(staged.glob("conda/*/*")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", choices=["github", "index", "conda"])
    parser.add_argument("staged", type=Path, help="the folder that `stage` wrote")


def main(args: argparse.Namespace) -> None:
    if args.destination == "conda":
        setting("ANACONDA_API_TOKEN")
        to_conda(args.staged, setting("CONDA_CHANNEL"))
        return
    repository = setting("GITHUB_REPOSITORY")
    if args.destination == "github":
        to_github(args.staged, repository)
        return
    home = f"{setting('GITHUB_SERVER_URL')}/{repository}"
    to_index(args.staged, f"{home}.git", f"{home}/releases/download/v{version_in(args.staged)}")
    # A push with the workflow's own token doesn't start a Pages build.
    run("gh", "api", "--method", "POST", f"repos/{repository}/pages/builds")
