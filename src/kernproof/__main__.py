"""The entry point of the command."""

import os
import sys


def main() -> None:
    # OpenMP reads this as torch is imported. Threads that spin while they wait stall each other when checks run
    # side by side, or beside anything else. A benchmark keeps the default, which is what an engine runs with.
    if sys.argv[1:2] in (["check"], ["replay"], ["mutants"]):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")

    from kernproof._cli import main as run

    run()


if __name__ == "__main__":
    main()
