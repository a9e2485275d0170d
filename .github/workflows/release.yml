# Builds every cell on CPU runners, tests each wheel on the GPUs that it fits, and publishes once.
# The page "Release from CI" of kbuild's manual shows how to call it.
name: kbuild release

on:
  workflow_call:
    inputs:
      kbuild:
        description: What pip installs kbuild from, such as "kbuild[cloud] @ git+URL@COMMIT".
        type: string
        required: true
      store:
        description: Where the wheels are published.
        type: string
        required: true
      runs-on:
        description: Runner labels, one KIND=LABELS on each line, such as h100=self-hosted,hopper or x86_64=big.
        type: string
        default: ""
      release-runs-on:
        description: The runner that plans and publishes.
        type: string
        default: ubuntu-24.04
      name:
        description: Starts the names of its artifacts. Each call in one run needs its own.
        type: string
        default: kbuild
      recipe:
        description: The recipe, if it is not the repository's default.
        type: string
        default: ""
      suite:
        description: smoke, bounded or full.
        type: string
        default: smoke
      channel:
        description: The store's channel.
        type: string
        default: stable
      against:
        description: A channel. The release is held back if it is worse than the one before it there.
        type: string
        default: ""
      fleet:
        description: A fleet file. Each of its machines needs a wheel that runs.
        type: string
        default: ""
      untested:
        description: Why code may be published that no runner's GPU can test.
        type: string
        default: ""
      shared-cache:
        description: A store for compiled work. Only protected branches and tags write to it.
        type: string
        default: ""
      dry-run:
        description: Check everything, and publish nothing.
        type: boolean
        default: false
    secrets:
      store-variables:
        description: The store's credentials, one NAME=VALUE on each line. Only the publishing step sees them.
      store-reader-variables:
        description: Credentials that can only read the store. With `against`, the GPU runners fetch older wheels.
      cache-variables:
        description: The same for the shared cache. Only the building step sees them.
      signing-key:
        description: A private key in PEM, to sign with.

permissions:
  contents: read

defaults:
  run:
    shell: bash

# Inputs reach commands only as variables, so that none can be taken for code.
env:
  REQUIREMENT: ${{ inputs.kbuild }}
  KBUILD_RECIPE: ${{ inputs.recipe }}
  KBUILD_SUITE: ${{ inputs.suite }}

jobs:
  plan:
    runs-on: ${{ inputs.release-runs-on }}
    outputs:
      builds: ${{ steps.plan.outputs.builds }}
      tests: ${{ steps.plan.outputs.tests }}
    steps:
      - &checkout
        uses: actions/checkout@v7
        with:
          submodules: recursive
          persist-credentials: false
      - &python
        uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - &install
        name: Install kbuild
        run: |
          : "${REQUIREMENT:?say what pip installs kbuild from, such as kbuild @ git+URL@COMMIT}"
          python -m venv --clear "$RUNNER_TEMP/kbuild"
          "$RUNNER_TEMP/kbuild/bin/pip" install --quiet -- "$REQUIREMENT"
          echo "$RUNNER_TEMP/kbuild/bin" >>"$GITHUB_PATH"
      - name: Plan
        id: plan
        env:
          KBUILD_RUNS_ON: ${{ inputs.runs-on }}
        run: |
          builds=$(kbuild plan --format github)
          tests=$(kbuild plan --format github-tests)
          printf 'builds=%s\ntests=%s\n' "$builds" "$tests" >>"$GITHUB_OUTPUT"

  build:
    name: build ${{ matrix.name }}
    needs: plan
    runs-on: ${{ matrix.runs-on }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.builds) }}
    steps:
      - *checkout
      - *python
      - *install
      - name: Build
        env:
          SM: ${{ matrix.sm }}
          CELLS: ${{ matrix.cells }}
          VARIABLES: ${{ secrets.cache-variables }}
          KBUILD_SHARED_CACHE: ${{ inputs.shared-cache }}
          KBUILD_SHARED_CACHE_READ_ONLY: ${{ !github.ref_protected }}
        run: |
          while read -r line; do
            if [[ $line == *=* ]]; then echo "::add-mask::${line#*=}" && export "${line?}"; fi
          done <<<"$VARIABLES"
          kbuild build --locked --sm "$SM" --cell "$CELLS"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ inputs.name }}--wheels-${{ matrix.name }}
          # Those of several jobs would overwrite each other. The release writes it again.
          path: |
            dist/*
            !dist/SHA256SUMS
          overwrite: true

  test:
    name: test ${{ matrix.name }} on sm_${{ matrix.gpu }}
    needs: [plan, build]
    if: ${{ fromJSON(needs.plan.outputs.tests).include[0] }}
    runs-on: ${{ matrix.runs-on }}
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.tests) }}
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - *install
      # A runner of one's own keeps its workspace from job to job, and empties only this folder.
      - uses: actions/download-artifact@v8
        with:
          name: ${{ inputs.name }}--wheels-${{ matrix.name }}
          path: ${{ runner.temp }}/dist
      - name: Test
        env:
          GPU: ${{ matrix.gpu }}
        run: |
          for wheel in "$RUNNER_TEMP"/dist/*.whl; do kbuild test "$wheel" --for-release --sm "$GPU"; done
      - name: Benchmark
        env:
          GPU: ${{ matrix.gpu }}
          AGAINST: ${{ inputs.against }}
          VARIABLES: ${{ secrets.store-reader-variables }}
          KBUILD_STORE: ${{ inputs.store }}
        run: |
          [[ $AGAINST ]] || exit 0
          while read -r line; do
            if [[ $line == *=* ]]; then echo "::add-mask::${line#*=}" && export "${line?}"; fi
          done <<<"$VARIABLES"
          unset VARIABLES
          for wheel in "$RUNNER_TEMP"/dist/*.whl; do
            kbuild benchmark "$wheel" --for-release --against "$AGAINST" --sm "$GPU"
          done
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ inputs.name }}--receipts-${{ matrix.name }}-sm${{ matrix.gpu }}
          path: |
            ${{ runner.temp }}/dist/*.receipt.json
            ${{ runner.temp }}/dist/*.benchmark.json
          overwrite: true

  publish:
    needs: [build, test]
    # With no GPU runner the tests are skipped. One that broke down is never waived.
    if: ${{ !cancelled() && needs.build.result == 'success' && (needs.test.result == 'success' || needs.test.result == 'skipped') }}
    runs-on: ${{ inputs.release-runs-on }}
    steps:
      - *checkout
      - *python
      - *install
      - uses: actions/download-artifact@v8
        with:
          pattern: ${{ inputs.name }}--*
          merge-multiple: true
          path: dist
      - name: Verify and publish
        env:
          VARIABLES: ${{ secrets.store-variables }}
          SIGNING_KEY: ${{ secrets.signing-key }}
          KBUILD_STORE: ${{ inputs.store }}
          KBUILD_CHANNEL: ${{ inputs.channel }}
          AGAINST: ${{ inputs.against }}
          KBUILD_FLEET: ${{ inputs.fleet }}
          KBUILD_UNTESTED: ${{ inputs.untested }}
          KBUILD_DRY_RUN: ${{ inputs.dry-run }}
        run: |
          while read -r line; do
            if [[ $line == *=* ]]; then echo "::add-mask::${line#*=}" && export "${line?}"; fi
          done <<<"$VARIABLES"
          if [[ $SIGNING_KEY ]]; then
            export KBUILD_SIGNING_KEY=$RUNNER_TEMP/key.pem
            (umask 077 && printenv SIGNING_KEY >"$KBUILD_SIGNING_KEY")
          fi
          unset VARIABLES SIGNING_KEY
          kbuild release --no-build ${AGAINST:+--against "$AGAINST"}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ inputs.name }}-report
          path: dist/kbuild-release.html
          overwrite: true
