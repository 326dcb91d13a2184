# Save as .github/workflows/safety.yml. It expects a clone of polycone in the folder polycone, such as a submodule.
name: safety
on: pull_request
permissions:
  contents: read
jobs:
  diff:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          submodules: true
      - uses: ./polycone
        with:
          base: ibm-granite/granite-4.0-350m
          candidate: tuned
          policy: policy.toml
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # only for gated or private models; with a token, no model is cached
