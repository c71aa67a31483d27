"""Reads a program's flags as the commands do."""

from headlong.cli.options import Parser as FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
