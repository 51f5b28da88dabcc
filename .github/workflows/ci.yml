name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    name: Lint, CUDA wheel and tests
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # The version comes from the tags.
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: .ci/run

  platforms:
    name: Platforms
    uses: ./.github/workflows/wheels.yml
    with:
      scope: push
