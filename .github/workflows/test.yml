# The linters and the tests, on each system. Windows has no make, so they are called directly.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Windows, os: windows-latest, python: "3.13", extra: dev }
          - { name: macOS, os: macos-latest, python: "3.13", extra: dev }
          - { name: Linux, os: ubuntu-latest, python: "3.13", extra: dev }
          - { name: Colab's versions, os: ubuntu-latest, python: "3.13", extra: colab }
          - { name: Kaggle's versions, os: ubuntu-latest, python: "3.12", extra: kaggle }
          - { name: The floors, os: ubuntu-latest, python: "3.10", extra: old }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install OpenMP, for LightGBM
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: python -m pip install --editable ".[${{ matrix.extra }}]"
      # Only the extra `dev` has the linters.
      - run: python tests/run.py ${{ matrix.extra != 'dev' && '--without lint' || '' }}
