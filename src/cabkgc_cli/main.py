"""Complete a knowledge graph: train a model on facts, score it, and ask for the missing ones."""

import argparse
import gc
import logging
import os
import pkgutil
import re
import sys
import warnings
from importlib import import_module
from types import ModuleType

import cabkgc_cli
from cabkgc_cli.compiling import start_kernel_compilation
from cabkgc_cli.output import configure_streams

# `--help` lists these first, in workflow order. The other commands follow alphabetically.
COMMAND_ORDER = (
    "train",
    "inspect",
    "evaluate",
    "predict",
    "score",
    "complete",
    "audit",
    "add",
    "export",
    "rules",
    "embeddings",
    "explore",
    "serve",
)


def find_commands() -> dict[str, ModuleType]:
    """Return the command modules by name: the modules of this package that have `add_arguments`."""
    module_names = sorted(module.name for module in pkgutil.iter_modules(cabkgc_cli.__path__))
    modules = {
        name: import_module(f"cabkgc_cli.{name}") for name in (*COMMAND_ORDER, *module_names)
    }
    return {name: module for name, module in modules.items() if hasattr(module, "add_arguments")}


def build_parser() -> argparse.ArgumentParser:
    """Build the argument parser, with a subparser for each command."""
    parser = argparse.ArgumentParser(
        prog="cabkgc", description=__doc__, epilog="To try it: cabkgc train countries"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in find_commands().items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(
            command_name=name,
            run=module.run,
            is_shared=getattr(module, "SHARED_BY_PROCESSES", False),
            uses_kernels=getattr(module, "USES_KERNELS", True),
        )
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the `cabkgc` program, and return its exit status.

    Args:
        argv: The arguments. If None, `sys.argv` is used, and the program assumes that it owns the
            process: it tunes the allocator and may compile kernels in a subprocess.
    """
    configure_streams()
    arguments = build_parser().parse_args(argv)
    # PyTorch's idle threads spin for milliseconds by default. If another program competes
    # for the cores, they wait out each other's time slices, and training is many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK", "0") != "0":
        # Under torchrun, only rank 0 prints, and only rank 0 runs a non-distributed command.
        if not arguments.is_shared:
            return 0
        os.environ["TQDM_DISABLE"] = "1"
        logging.disable(logging.WARNING)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    try:
        return _run_command(arguments, owns_process=argv is None)
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python's final flush would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        if argv is None:
            gc.freeze()  # Python would otherwise traverse every object at exit


def _silence_transformers(transformers_logging: ModuleType) -> None:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()


def _run_command(arguments: argparse.Namespace, owns_process: bool) -> int:
    """Import and configure the library, run the command, and print any expected error."""
    from wrapt import register_post_import_hook

    import cabkgc_hf
    from cabkgc_hf.runtime.allocator import tune_allocator

    is_standalone = owns_process and "WORLD_SIZE" not in os.environ
    compile_process = (
        start_kernel_compilation() if is_standalone and arguments.uses_kernels else None
    )
    # Importing the command's function creates up to a million long-lived objects, which the
    # collector need not traverse.
    gc.disable()
    getattr(cabkgc_hf, arguments.command_name, None)
    gc.freeze()
    gc.enable()
    if compile_process:
        from cabkgc_hf.runtime.kernels import precompile_processes

        precompile_processes.append(compile_process)
    if owns_process:
        tune_allocator()
    register_post_import_hook(_silence_transformers, "transformers.utils.logging")
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # the Trainer passes it
    logger = logging.getLogger("cabkgc_hf")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    try:
        return arguments.run(arguments)
    except BrokenPipeError:
        raise
    except (cabkgc_hf.CabKgcError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        # PyTorch's OutOfMemoryError is not raised on the CPU, so match the message.
        if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
            raise
    # Printing needs some memory, which the traceback releases only after the `except` block.
    print("error: Out of memory. Use a larger machine or a smaller graph.", file=sys.stderr)
    return 1
