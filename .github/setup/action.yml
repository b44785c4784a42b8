name: Set up
description: The Python and the package index that the make targets use on GitHub's machines

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    # torch's default build brings several GB of CUDA, which would fill the disk.
    - run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >>"$GITHUB_ENV" && mkdir -p results
      shell: bash
