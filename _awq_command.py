"""Starts the `awq` command, from outside the package: AutoAWQ installs over the package, and leaves it unimportable."""

import json
import sys
from importlib import metadata, util

_REINSTALL = "install awq again with `pip install --force-reinstall --no-deps`"


def clash() -> str | None:
    """What AutoAWQ has done to this install, and the fix."""
    try:
        version = metadata.version("autoawq")
    except metadata.PackageNotFoundError:
        spec = util.find_spec("awq")
        if spec and spec.origin:
            return None
        return f"Files of awq are missing, as after uninstalling AutoAWQ, which shared them. To mend it, {_REINSTALL}."
    return (
        f"AutoAWQ {version} is installed too. Both packages are named `awq`, so each overwrites or hides the other's "
        f"files. Run `pip uninstall autoawq autoawq-kernels`, then {_REINSTALL}."
    )


def main() -> int:
    try:
        from awq import cli

        return cli.main()
    except Exception:
        if not (problem := clash()):
            raise
    if sys.argv[1:] == ["doctor", "--json"]:
        sys.stdout.write(json.dumps({"ok": False, "problems": [problem]}) + "\n")
    else:
        sys.stderr.write(f"awq: error: {problem}\n")
    return 1
