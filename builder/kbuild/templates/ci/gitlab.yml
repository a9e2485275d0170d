# Builds, tests and publishes the wheels. Only a tag publishes, and any other run ends in a folder on the runner.
#
# Set these variables in the project's settings, beside the store's credentials:
#   RELEASE_STORE     The store that a tag publishes to, such as s3://wheels/kernels.
#   KBUILD_RUNS_ON    The tags of your GPU runners, as lines such as h100=hopper.
#   RELEASE_UNTESTED  If some GPU has no runner, the reason to publish its code all the same.
#   KBUILD_AGAINST    To stop a release that is worse than the last one, a channel such as stable.
workflow:
  rules:
    - if: $CI_COMMIT_TAG
      variables: {KBUILD_STORE: $RELEASE_STORE, KBUILD_UNTESTED: $RELEASE_UNTESTED}
    - when: always

variables:
  KBUILD_RECIPE: @RECIPE@
  KBUILD_STORE: trial
  KBUILD_UNTESTED: This run is only a trial.

include: .kbuild-defaults.yml

plan:
  stage: build
  script: kbuild plan --format gitlab > kbuild.yml
  artifacts:
    paths: [kbuild.yml]

release:
  stage: deploy
  trigger:
    strategy: depend
    include:
      - {artifact: kbuild.yml, job: plan}
      - local: .kbuild-defaults.yml
