"""The static package index (PEP 503), laid out like PyTorch's: whl/<variant>/awq/, and whl/awq/ for all variants.

The pages only link to the wheels. whl/files.json remembers every wheel ever added, so earlier releases stay listed.
"""

import hashlib
import html
import json
import zipfile
from collections.abc import Iterable, Mapping
from email.parser import BytesHeaderParser
from pathlib import Path
from urllib.parse import quote

from packaging.utils import parse_wheel_filename

from ci.shell import ReleaseError

Entry = Mapping[str, str]


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def add(site: Path, wheels: Iterable[Path], base_url: str) -> None:
    """Lists `wheels`, which are served under `base_url`, beside whatever `site` already lists."""
    manifest = site / "whl" / "files.json"
    entries: dict[str, Entry] = json.loads(manifest.read_text(encoding="utf-8")) if manifest.exists() else {}
    for wheel in wheels:
        entry = describe(wheel, base_url)
        if entries.get(wheel.name, entry)["sha256"] != entry["sha256"]:
            raise ReleaseError(f"{wheel.name} is already in the index with other contents. Release a new version.")
        entries[wheel.name] = entry
    entries = {name: entries[name] for name in sorted(entries, key=lambda name: (parse_wheel_filename(name)[1], name))}

    variants = sorted({entry["variant"] for entry in entries.values()})
    write_index(site / "whl", entries)
    for variant in variants:
        write_index(
            site / "whl" / variant, {name: entry for name, entry in entries.items() if entry["variant"] == variant}
        )
    write_page(site, "awq wheels", [link(f"whl/{variant}/awq/", variant) for variant in variants])
    manifest.write_text(json.dumps(entries, indent=1) + "\n", encoding="utf-8")
    (site / ".nojekyll").touch()  # GitHub Pages then serves the files as they are.


def describe(wheel: Path, base_url: str) -> Entry:
    version = parse_wheel_filename(wheel.name)[1]
    if not version.local:
        raise ReleaseError(f"{wheel.name} has no variant label. It belongs on PyPI.")
    with zipfile.ZipFile(wheel) as archive:
        metadata = BytesHeaderParser().parsebytes(archive.read(f"awq-{version}.dist-info/METADATA"))
    return {
        "variant": version.local,
        "url": f"{base_url.rstrip('/')}/{quote(wheel.name)}",
        "sha256": sha256(wheel),
        "requires_python": metadata.get("Requires-Python", ""),
    }


def write_index(folder: Path, entries: Mapping[str, Entry]) -> None:
    write_page(folder, "Simple index", [link("awq/", "awq")])
    links = [link(f"{e['url']}#sha256={e['sha256']}", name, e["requires_python"]) for name, e in entries.items()]
    write_page(folder / "awq", "Links for awq", links)


def link(url: str, text: str, requires_python: str = "") -> str:
    extra = f' data-requires-python="{html.escape(requires_python)}"' if requires_python else ""
    return f'<a href="{html.escape(url)}"{extra}>{html.escape(text)}</a><br>'


def write_page(folder: Path, title: str, links: list[str]) -> None:
    head = (
        f'<head><meta charset="utf-8"><meta name="pypi:repository-version" content="1.0"><title>{title}</title></head>'
    )
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en">',
        head,
        "<body>",
        f"<h1>{title}</h1>",
        *links,
        "</body>",
        "</html>",
        "",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "index.html").write_text("\n".join(lines), encoding="utf-8")
