# A pushed tag publishes. A manual run is a dry run: it stops at the `staged` artifact, even when started on a tag.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

defaults:
  run:
    shell: bash

jobs:
  wheels:
    name: Wheels
    uses: ./.github/workflows/wheels.yml
    with:
      scope: release
      tag: ${{ github.ref_type == 'tag' && github.ref_name || '' }}

  gpu:
    name: GPU
    needs: wheels
    if: vars.GPU_RUNNER == 'true'
    uses: ./.github/workflows/gpu.yml
    with:
      released: true

  sdist:
    name: Source distribution
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # The version comes from the tags.
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: ci/do sdist
      - run: ci/do cells wheelhouse/*.tar.gz --torch latest --torch-backend cpu
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: built-sdist
          path: wheelhouse/*.tar.gz
          if-no-files-found: error

  conda:
    name: Conda ${{ matrix.platform }} ${{ matrix.variant }}
    needs: wheels
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.wheels.outputs.builds) }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # The version comes from the tags.
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: ci/do conda "$VARIANT"
        env:
          VARIANT: ${{ matrix.variant }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: built-conda-${{ matrix.platform }}-${{ matrix.variant }}
          path: wheelhouse/*/*.conda
          if-no-files-found: error

  stage:
    name: Stage
    needs: [wheels, gpu, sdist, conda]
    # The GPU job alone may be skipped, where there is no such runner.
    if: >-
      !cancelled() && needs.wheels.result == 'success' && needs.sdist.result == 'success'
      && needs.conda.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.gpu.result)
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: built-*
          merge-multiple: true
          path: wheelhouse
      - run: ci/do stage wheelhouse staged --tag "$TAG"
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: staged
          path: staged
          if-no-files-found: error

  # Each job below spells its condition out, since a skipped GPU job would otherwise skip it too.
  publish-github:
    name: Publish the GitHub release and the index
    needs: stage
    if: ${{ !cancelled() && needs.stage.result == 'success' && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: release
    permissions:
      contents: write # To make the release, and to push the index's branch.
      pages: write # To have that branch served.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: staged
          path: staged
      - run: |
          gh auth setup-git
          ci/do publish github staged
          ci/do publish index staged
        env:
          GH_TOKEN: ${{ github.token }}

  publish-conda:
    name: Publish to the conda channel
    needs: stage
    if: ${{ !cancelled() && needs.stage.result == 'success' && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: conda
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: staged
          path: staged
      - run: ci/do publish conda staged
        env:
          ANACONDA_API_TOKEN: ${{ secrets.ANACONDA_API_TOKEN }}
          CONDA_CHANNEL: ${{ vars.CONDA_CHANNEL }}

  publish-pypi:
    name: Publish to PyPI
    needs: publish-github # PyPI never lets a file be replaced, so it waits.
    if: ${{ !cancelled() && needs.publish-github.result == 'success' && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: pypi
    permissions:
      id-token: write # For trusted publishing.
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: staged
          path: staged
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
        with:
          packages-dir: staged/pypi
          skip-existing: true
