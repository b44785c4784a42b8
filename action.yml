name: kernproof
description: Checks an LLM-inference kernel against kernproof's reference
branding:
  icon: check-circle
  color: green

inputs:
  op:
    description: The op, such as quant_int8
    required: true
  impl:
    description: Your kernels, one a line, each as FILE.py:FUNCTION, MODULE:FUNCTION or torch.ops.X.Y
    required: true
  profile:
    description: quick, full or nightly
    default: full
  arguments:
    description: More flags of `kernproof check`. Quotes group words, and nothing is expanded
    default: ""
  install:
    description: With false, the kernproof that is installed already is used
    default: "true"

outputs:
  results:
    description: The folder that holds results.json and report.html
    value: ${{ steps.check.outputs.results }}

runs:
  using: composite
  steps:
    # Inputs travel in the environment, so no shell ever reads them.
    - id: check
      shell: bash
      run: python "$GITHUB_ACTION_PATH/.github/action/check.py"
      env:
        INPUT_OP: ${{ inputs.op }}
        INPUT_IMPL: ${{ inputs.impl }}
        INPUT_PROFILE: ${{ inputs.profile }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_INSTALL: ${{ inputs.install }}
