# Builds, tests and publishes the wheels. Only a tag publishes, and any other run ends in a folder on the runner.
#
# Set these in the repository's settings:
#   variable KBUILD_STORE         The store that a tag publishes to, such as s3://wheels/kernels.
#   secret   KBUILD_STORE_WRITER  The store's credentials, as lines such as AWS_ACCESS_KEY_ID=...
#   variable KBUILD_RUNS_ON       The labels of your GPU runners, as lines such as h100=self-hosted,hopper.
#   variable KBUILD_UNTESTED      If some GPU has no runner, the reason to publish its code all the same.
#   variable KBUILD_AGAINST       To stop a release that is worse than the last one, a channel such as stable.
#   secret   KBUILD_STORE_READER  With that, credentials with which the GPU runners can read the store.
name: kbuild

on:
  pull_request:
  push:
    branches: [main, master]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    uses: ./.github/workflows/kbuild-jobs.yml
    with:
      kbuild: @REQUIREMENT@
      recipe: @RECIPE@
      store: ${{ github.ref_type != 'tag' && 'trial' || vars.KBUILD_STORE }}
      runs-on: ${{ vars.KBUILD_RUNS_ON }}
      against: ${{ github.ref_type == 'tag' && vars.KBUILD_AGAINST || '' }}
      untested: ${{ github.ref_type != 'tag' && 'This run is only a trial.' || vars.KBUILD_UNTESTED }}
    secrets:
      store-variables: ${{ github.ref_type == 'tag' && secrets.KBUILD_STORE_WRITER || '' }}
      store-reader-variables: ${{ github.ref_type == 'tag' && secrets.KBUILD_STORE_READER || '' }}
