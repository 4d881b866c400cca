name: Release

on:
  push:
    tags: ["v*"]

jobs:
  wheel:
    strategy:
      matrix:
        include:
          - os: ubuntu-24.04
            image: pytorch/manylinux2_28-builder:cpu
          - os: ubuntu-24.04-arm
            image: pytorch/manylinux2_28_aarch64-builder:cpu-aarch64
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.image }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v7
      - run: scripts/build-wheel
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.os }}
          path: dist

  publish:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
