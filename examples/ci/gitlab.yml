# Add to .gitlab-ci.yml. It expects a clone of polycone in the folder polycone, such as a submodule.
safety:
  image: python:3.11
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    BASE: ibm-granite/granite-4.0-350m
    CANDIDATE: tuned
    GIT_SUBMODULE_STRATEGY: normal
  cache:
    key: polycone-public-models
    paths: [.public-models]
    when: always
  before_script:
    - pip install -q ./polycone
    # Other merge requests can read the cache, so only anonymous downloads go into it.
    - |
      if python -I -c '
      import os, sys, huggingface_hub
      sys.exit(bool(os.getenv("HF_OIDC_RESOURCE") or os.getenv("HF_ENDPOINT") or huggingface_hub.get_token()))'
      then export HF_HUB_CACHE="$CI_PROJECT_DIR/.public-models"
      fi
  script:
    - polycone diff "$BASE" "$CANDIDATE" --thresholds policy.toml --out polycone-diff
  artifacts:
    when: always
    expose_as: polycone diff
    paths: [polycone-diff/diff.md, polycone-diff/diff.html, polycone-diff/diff.json]
    reports:
      junit: polycone-diff/junit.xml
