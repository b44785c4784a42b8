"""The entry point of the command."""

import os
import sys
import traceback

from kernproof._streams import make_lossy


def main() -> None:
    # OpenMP reads this as torch is imported. Threads that spin while they wait stall each other when checks run
    # side by side, or beside anything else. A benchmark keeps the default, which is what an engine runs with.
    if sys.argv[1:2] in (["check"], ["replay"], ["mutants"], ["table"]):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")

    output = make_lossy()
    try:
        from kernproof._cli import main as run
        from kernproof._harness import fork_server

        fork_server.promise_clean()
        run()
    except SystemExit as ending:
        sys.stdout.flush()
        if ending.code or output.error is None or isinstance(output.error, BrokenPipeError):  # as under `head`
            raise
        print(f"kernproof: cannot write the output: {output.error.strerror}", file=sys.stderr)
        sys.exit(2)
    except Exception:  # as when torch finds too little memory to load in. Exit 1 would say that a kernel failed
        traceback.print_exc()
        sys.exit(2)


if __name__ == "__main__":
    main()
