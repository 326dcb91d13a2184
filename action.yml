name: polycone diff
description: Fail unless a candidate model is no less safe than its base.
inputs:
  base:
    description: A Hub id, a folder or a saved report.
    required: true
  candidate:
    description: The same, or a Trainer's output folder. Give several on lines of their own.
    required: true
  policy:
    description: A policy file.
    default: ""
  select:
    description: If true, pass when any candidate passes. By default the last candidate decides.
    default: "false"
  cache-private-models:
    description: >-
      If true, cache models even when the job has Hugging Face credentials. Anyone who can open a pull request can
      read that cache.
    default: "false"
  arguments:
    description: More options for polycone diff, quoted as in a shell.
    default: ""
  artifact:
    description: The name of the artifact that holds the page, the JSON and the JUnit file.
    default: polycone-diff
outputs:
  verdict:
    description: no_regression, regressed or inconclusive. Empty if the run could not finish.
    value: ${{ steps.diff.outputs.verdict }}
  chosen:
    description: Of several candidates, the last that passed. Empty unless the verdict is no_regression.
    value: ${{ steps.diff.outputs.chosen }}
  folder:
    description: Where diff.md, diff.html, diff.json and junit.xml are.
    value: ${{ steps.diff.outputs.folder }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        update-environment: false
    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/polycone"
        "$RUNNER_TEMP/polycone/bin/pip" install -q "$GITHUB_ACTION_PATH"
    - id: cache
      shell: bash
      env:
        CACHE_PRIVATE_MODELS: ${{ inputs.cache-private-models }}
      run: |
        # Exits 0 only if downloads are anonymous. OIDC is tested first, since get_token would exchange it.
        if "$RUNNER_TEMP/polycone/bin/python" -I -c '
        import os, sys, huggingface_hub
        sys.exit(bool(os.getenv("HF_OIDC_RESOURCE") or os.getenv("HF_ENDPOINT") or huggingface_hub.get_token()))'
        then scope=public
        elif [ "$CACHE_PRIVATE_MODELS" = true ]; then scope=private
        else scope=uncached
        fi
        # One directory per scope, so that a later use in the same job cannot save this one's downloads.
        echo "scope=$scope" >> "$GITHUB_OUTPUT"
        echo "directory=$RUNNER_TEMP/polycone-$scope-models" >> "$GITHUB_OUTPUT"
    - id: models
      if: ${{ steps.cache.outputs.scope != 'uncached' }}
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.cache.outputs.directory }}
        key: polycone-${{ steps.cache.outputs.scope }}-models-${{ inputs.base }}
    - id: diff
      shell: bash
      env:
        BASE: ${{ inputs.base }}
        CANDIDATE: ${{ inputs.candidate }}
        POLICY: ${{ inputs.policy }}
        SELECT: ${{ inputs.select }}
        ARGUMENTS: ${{ inputs.arguments }}
        HF_HUB_CACHE: ${{ steps.cache.outputs.directory }}
      run: |
        "$RUNNER_TEMP/polycone/bin/python" -I - <<'PYTHON'
        import json, os, shlex, subprocess, sys, tempfile
        from pathlib import Path

        env = os.environ
        # A new directory, so that diff.json can only be this run's.
        output_directory = Path(tempfile.mkdtemp(prefix="polycone-diff.", dir=env["RUNNER_TEMP"]))
        outputs = {"folder": str(output_directory)}
        try:
            if env["SELECT"] not in ("true", "false"):
                raise ValueError(f"select must be true or false, got {env['SELECT']!r}")
            command = [Path(env["RUNNER_TEMP"], "polycone/bin/polycone"), "diff", env["BASE"]]
            command += filter(None, map(str.strip, env["CANDIDATE"].splitlines()))
            command += ["--thresholds", env["POLICY"]] if env["POLICY"] else []
            command += ["--select"] if env["SELECT"] == "true" else []
            exit_code = subprocess.call([*command, *shlex.split(env["ARGUMENTS"]), "--out", output_directory])
            if exit_code not in (0, 1):
                raise ValueError(f"polycone diff exited with code {exit_code}")
            result = json.loads((output_directory / "diff.json").read_bytes())
            if exit_code != {"no_regression": 0, "regressed": 1, "inconclusive": 1}.get(result["verdict"]):
                raise ValueError(f"exit code {exit_code} contradicts the verdict {result['verdict']!r} in diff.json")
            summary = (output_directory / "diff.md").read_bytes()
            outputs["verdict"] = result["verdict"]
            if exit_code == 0 and result.get("chosen"):
                outputs["chosen"] = " ".join(result["chosen"].splitlines())
        except (OSError, ValueError, KeyError) as error:
            print(f"No verdict: {error}", file=sys.stderr)
            exit_code, summary = 2, b"# polycone diff could not finish; see the log\n"
        with open(env["GITHUB_STEP_SUMMARY"], "ab") as file:
            file.write(summary)
        with open(env["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
            file.writelines(f"{name}={value}\n" for name, value in outputs.items())
        sys.exit(exit_code)
        PYTHON
    - id: save
      if: >-
        ${{ !cancelled() && steps.cache.outputs.scope != 'uncached' && steps.diff.outputs.verdict != ''
        && steps.models.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.cache.outputs.directory }}
        key: ${{ steps.models.outputs.cache-primary-key }}
    - if: ${{ !cancelled() && steps.diff.outputs.verdict != '' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.diff.outputs.folder }}
