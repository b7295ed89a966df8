name: forkguard
description: Fail the change that adds a fork which would break an MPI, Horovod or NCCL job
branding:
  icon: shield
  color: orange

inputs:
  run:
    description: Shell commands to guard and then report on.
  phase:
    description: In place of run. "guard" guards the later steps, and "report" judges them.
  assume:
    description: Judge forks as a cluster would. efa, verbs, or a file from `forkguard doctor --save`.
  fail-on:
    description: The least finding that fails the job. error (the default), warning or never.
  baseline:
    description: A file of accepted findings, from `forkguard report --write-baseline`.
  mode:
    description: What happens at a dangerous fork. log (the default), raise, abort, spawn or fix.
  workers:
    description: Where multiprocessing's workers come from. fork (the default) or server.
  working-directory:
    description: Where the commands run, and where relative paths and pyproject.toml are looked up.
    default: .
  python:
    description: The Python that forkguard is installed with. The job may use any other.
    default: python3

outputs:
  records:
    description: The directory of the run's records.
    value: ${{ steps.forkguard.outputs.records }}
  sarif:
    description: The report as a SARIF file for code scanning, without the accepted findings.
    value: ${{ steps.forkguard.outputs.sarif }}
  junit:
    description: The report as a JUnit file.
    value: ${{ steps.forkguard.outputs.junit }}

runs:
  using: composite
  steps:
    - id: forkguard
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs travel in variables, so that none of them is read as part of this script.
      env:
        INPUT_RUN: ${{ inputs.run }}
        INPUT_PHASE: ${{ inputs.phase }}
        INPUT_ASSUME: ${{ inputs.assume }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_MODE: ${{ inputs.mode }}
        INPUT_WORKERS: ${{ inputs.workers }}
        INPUT_PYTHON: ${{ inputs.python }}
        # This step leaves no records, or it would count as a process of the job.
        FORKGUARD_OUT: ""
      run: bash "$GITHUB_ACTION_PATH/scripts/github-action"
