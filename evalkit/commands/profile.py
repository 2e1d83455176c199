"""`evalkit profile`. It shares the workbench of `try`, so the first try is a warm one."""

import argparse
import importlib

from evalkit.errors import UsageError
from evalkit.workbench.words import is_about_candidate


def main(arguments: argparse.Namespace) -> int:
    for word in arguments.keys:
        if is_about_candidate(word):
            raise UsageError(f"profile times the plain model: leave out {word}")
    ask = importlib.import_module("evalkit.commands.try").ask  # `try` cannot follow `import`
    return int(ask(arguments, arguments.keys, starters=arguments.starters))
