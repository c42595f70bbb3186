"""Run Python code in a new process, without importing torch again.

The process is forked from a server that has imported only `PRELOADED_MODULES`. It imports this
package, Transformers and the Hub client itself, so they read its environment variables. Use
`subprocess` for variables that Python or torch read at startup, such as `OMP_NUM_THREADS`.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED_MODULES = ["torch._dynamo", "numba", "pandas", "sklearn.metrics"]
TIMEOUT_SECONDS = 600
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED_MODULES)


def run_python(*arguments, env=None, cwd=None, check=True):
    """Run `python *arguments` and return a `CompletedProcess` with its output as text.

    Args:
        arguments: `-c CODE`, `-m MODULE` or a script's path, followed by its arguments.
        env: The complete environment. The default is the current one.
        cwd: The working directory. The default is the current one.
        check: Whether to assert that the exit status is 0.
    """
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, name) for name in ("stdout", "stderr")]
        process = _context.Process(
            target=_run_main,
            args=(arguments, dict(os.environ if env is None else env), cwd, output_paths),
        )
        process.start()
        try:
            process.join(TIMEOUT_SECONDS)
        finally:
            process.kill()
            process.join()
        result = subprocess.CompletedProcess(
            arguments, process.exitcode, *(path.read_text() for path in output_paths)
        )
    assert not (check and result.returncode), result.stderr
    return result


def _run_main(arguments, env, cwd, output_paths):
    gc.freeze()
    multiprocessing.set_start_method(None, force=True)  # restores the platform's default
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or Path.cwd())
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            sys.path.insert(0, str(Path(script).parent))
            runpy.run_path(script, run_name="__main__")
