"""The llama.cpp that the tests of GGUF files run."""

import argparse

from ci.environments import conda_forge, scripts_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> None:
    print(scripts_of(conda_forge("llama.cpp", "llama.cpp=9222=cpu*")))
