"""The `awq` command. Results go to stdout; progress, logs and errors go to stderr."""

import argparse
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from awq.errors import AWQError, is_out_of_memory
from awq.support.messages import inert, make_inert, summary
from awq.support.version import version

DESCRIPTION = "Activation-aware quantization of language models to 2 to 8 bits."
# Each is a module here with `add_arguments(parser)` and `run(args)`, and imports torch only inside `run`.
COMMANDS = ("quantize", "generate", "chat", "serve", "eval", "convert", "doctor", "bench")
SUBCOMMANDS = ("bench drafts", "bench generate", "bench llama-cpp", "bench quantize", "bench serve", "bench quality")
FAILED = 1
SIGNALLED = 128  # plus the signal's number, as a shell reports it


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        with _logging_to_stderr(), _inert_logs(), _cleaning_up_on_sigterm():
            status = args.run(args)
            sys.stdout.flush()
            return status
    except AWQError as error:
        return _fail(str(error), FAILED)
    except KeyboardInterrupt:
        return _fail("Interrupted.", SIGNALLED + signal.SIGINT)
    except BrokenPipeError:  # the reader has what it wanted, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(f"Out of memory ({summary(error)}). Use fewer or shorter samples, or another device.", FAILED)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    # A subcommand's name has two words, since argparse can't give `bench` both subcommands and positional arguments.
    name = " ".join(argv[:2])
    return _parser().parse_args([name, *argv[2:]] if name in SUBCOMMANDS else argv)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="awq", description=DESCRIPTION, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"awq {version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in (*COMMANDS, *SUBCOMMANDS):
        module = importlib.import_module(f"awq.cli.{name.replace(' ', '.').replace('-', '_')}")
        purpose = (module.__doc__ or "").partition("\n")[0]
        # No abbreviations: a later flag would change what they mean.
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _fail(message: str, status: int) -> int:
    sys.stderr.write(f"awq: error: {inert(message)}\n")
    return status


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("awq"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("awq: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _inert_logs() -> Iterator[None]:
    """Other libraries quote a model's files too."""
    make_record = logging.getLogRecordFactory()

    def make_inert_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(TypeError, ValueError):  # arguments that don't fit the message are for the handler to report
            make_inert(record)
        return record

    logging.setLogRecordFactory(make_inert_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Turn `kill` into an exception, so that a half-written output is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(SIGNALLED + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
