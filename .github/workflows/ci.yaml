name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  images:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        flavour: [cpu, cuda]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build the image and run its launch tests
        run: >-
          docker build --file docker/Dockerfile --shm-size 1g --target test
          --build-arg FLAVOUR=${{ matrix.flavour }} .
