"""Runs many short Python programs, each in a fork of this process, so that torch is imported only once.

Each line of stdin is a request, and each line of stdout is its reply, both in JSON. A request has the
`arguments` that `python` would get (`-m MODULE ...` or `SCRIPT ...`), a `cwd` and additions to the `env`.
"""

import contextlib
import gc
import io
import json
import os
import runpy
import sys
import tempfile
import traceback


def run_as_main(arguments):
    """Do what `python ARGUMENTS` does, in this process, and return the exit status."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    return 0


def run_in_child(request, stdout, stderr):
    """Serve a request in a forked child, and end the child whatever happens."""
    status = 70  # no command exits with this, so a crash is never taken for a refusal
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        os.chdir(request["cwd"])
        os.environ.update(request["env"])
        status = int(run_as_main(request["arguments"]))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def serve(request):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        pid = os.fork()
        if pid == 0:
            run_in_child(request, stdout, stderr)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        stdout.seek(0)
        stderr.seek(0)
        return {"returncode": status, "stdout": stdout.read(), "stderr": stderr.read()}


def main():
    # Whatever an import prints would be taken for a reply.
    with contextlib.redirect_stdout(io.StringIO()):
        import peft  # noqa: F401
        from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

        run_as_main(["-m", "workbench", "train", "--help"])  # builds the settings schema
    gc.freeze()  # or each child's first collection copies the whole heap
    for line in sys.stdin:
        print(json.dumps(serve(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
