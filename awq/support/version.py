"""The release of awq that is installed."""


def version() -> str:
    from importlib import metadata  # late: it takes longer to import than awq does

    try:
        return metadata.version("awq")
    except metadata.PackageNotFoundError:
        return "0+uninstalled"
