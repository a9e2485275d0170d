# Every job of kbuild's pipeline starts with this. The runners that build must allow user namespaces or containers.
variables:
  GIT_SUBMODULE_STRATEGY: recursive
  REQUIREMENT: @REQUIREMENT@

default:
  image: python:3.12
  before_script:
    - ': "${REQUIREMENT:?say what pip installs kbuild from, such as kbuild @ git+URL@COMMIT}"'
    - tools=$(mktemp -d)
    - python -m venv --clear "$tools/kbuild"
    - '"$tools/kbuild/bin/pip" install --quiet -- "$REQUIREMENT"'
    - export PATH="$tools/kbuild/bin:$PATH"
