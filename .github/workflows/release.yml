# A tag such as v0.1.0 builds each platform and drafts a release.
# Started by hand, it only builds.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The image's glibc, that of Ubuntu 22.04, is the oldest on which the binary is sure to start.
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04, image: "buildpack-deps:jammy" }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm, image: "buildpack-deps:jammy" }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: "1.100"
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install rustup
        if: matrix.image
        run: |
          curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"

      - name: Build
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          cargo build --release --locked -p tailpost

      - name: Compare the tag with the version
        if: github.ref_type == 'tag'
        run: test "$(target/release/tailpost --version)" = "tailpost ${GITHUB_REF_NAME#v}"

      - name: Run the demo
        run: target/release/tailpost demo

      - name: Make the archive
        run: |
          name=tailpost-$(target/release/tailpost --version | cut -d ' ' -f 2)-$TARGET
          mkdir -p dist "$name/man" "$name/completions"
          cp target/release/tailpost README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT "$name"
          "$name/tailpost" generate man "$name/man"
          "$name/tailpost" completions bash >"$name/completions/tailpost.bash"
          "$name/tailpost" completions zsh >"$name/completions/_tailpost"
          "$name/tailpost" completions fish >"$name/completions/tailpost.fish"
          tar -czf "dist/$name.tar.gz" "$name"

      - name: Make the .deb
        if: runner.os == 'Linux'
        run: packaging/build-deb target/release/tailpost dist

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true

      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum tailpost* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes tailpost* SHA256SUMS
