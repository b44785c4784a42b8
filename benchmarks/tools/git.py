"""Questions to the repository in the current folder."""

import os
import subprocess
import tempfile
from collections.abc import Iterable

from kernproof import UsageError


def git(*arguments: str, **environment: str) -> str:
    done = subprocess.run(["git", *arguments], env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"git {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout.strip()


def resolve(name: str) -> str:
    try:
        return git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except UsageError:
        raise UsageError(f"{name!r} is not a commit of this clone; a shallow clone may need `git fetch`") from None


def expand(names: Iterable[str]) -> list[str]:
    """Commits, and ranges such as A..B, which are taken oldest first."""
    found: list[str] = []
    for name in names:
        if ".." not in name:
            found.append(resolve(name))
        elif commits := git("rev-list", "--reverse", "--first-parent", "--end-of-options", name, "--").split():
            found += commits
        else:
            raise UsageError(f"the range {name} is empty; the older commit comes first")
    return list(dict.fromkeys(found))


def working_tree() -> str:
    """A git tree of the files as they are now, committed or not. The user's index is left alone."""
    with tempfile.TemporaryDirectory() as folder:
        for command in (["read-tree", "HEAD"], ["add", "--all"], ["write-tree"]):
            answer = git(*command, GIT_INDEX_FILE=f"{folder}/index")
    return answer
